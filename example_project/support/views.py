"""The page around the widget, and its experiments."""

import os
import signal

from django.conf import settings
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from chat_state.contrib import web
from example_project.support.models import Refund

MODES = {
    "serial": "One turn at a time. Later messages wait, and then get one answer.",
    "interrupt": "A new message stops the answer under way, and all get one answer.",
    "parallel": "Every message runs at once, so answers overlap.",
    "drop": "A message that arrives during a turn is dropped.",
}


def page(request: HttpRequest) -> HttpResponse:
    web.visitor(request)
    mode = request.GET.get("mode", "serial")
    if mode not in MODES:
        raise Http404
    about = {"model": settings.AGENT_MODEL, "can_be_killed": settings.DEBUG}
    chosen = {"modes": MODES, "mode": mode, "help": MODES[mode], "prefix": f"/chat/{mode}/"}
    return render(request, "support/chat.html", about | chosen)


def shipping(request: HttpRequest) -> HttpResponse:
    """Stands for a help page, which the agent gives as its source."""
    return HttpResponse("We ship on weekdays, by van.", content_type="text/plain")


def refunds(request: HttpRequest) -> HttpResponse:
    own = Refund.objects.filter(user_id=f"web:{web.visitor(request)}")
    return JsonResponse({"orders": list(own.order_by("pk").values_list("order", flat=True))})


@require_POST
@transaction.atomic
def pay_out(request: HttpRequest) -> HttpResponse:
    """Stands for the back office. Saving a refund is what tells its conversation."""
    own = Refund.objects.filter(user_id=f"web:{web.visitor(request)}")
    for refund in (unpaid := own.filter(is_paid_out=False)):
        refund.is_paid_out = True
        refund.save()
    return JsonResponse({"count": len(unpaid)})


@require_POST
def new_visitor(request: HttpRequest) -> HttpResponse:
    request.session.flush()
    return redirect("/")


@require_POST
def kill(request: HttpRequest) -> HttpResponse:
    """``make demo`` then starts the server again. It is off once the site has a SECRET_KEY."""
    if not settings.DEBUG:
        raise Http404
    os.kill(os.getpid(), signal.SIGKILL)
    return HttpResponse()

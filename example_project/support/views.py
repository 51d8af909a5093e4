"""The web page's API. A cookie names the visitor, and so their conversations."""

import re
import secrets
from collections.abc import Callable
from functools import wraps

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.views.decorators.csrf import ensure_csrf_cookie
from django.views.decorators.http import require_POST

from chat_state import Channel, Click, Message
from chat_state.exceptions import InvalidValue, QueueFull, StoreUnavailable
from example_project.support.agent import Ticket
from example_project.support.bots import channels
from example_project.support.models import Line, Refund
from example_project.support.page import show_event, show_note

MAX_TEXT = 2000


def _visitor(request: HttpRequest) -> str | None:
    name = request.COOKIES.get("visitor", "")
    return name if re.fullmatch(r"[0-9a-f]{16}", name) else None


@ensure_csrf_cookie
def page(request: HttpRequest) -> HttpResponse:
    response = render(request, "support/chat.html", {"model": settings.AGENT_MODEL})
    if not _visitor(request):
        response.set_cookie("visitor", secrets.token_hex(8), max_age=30 * 86400, samesite="Lax")
    return response


def api(
    view: Callable[[HttpRequest, Channel[Ticket], str, str], dict[str, object]],
) -> Callable[[HttpRequest, str], HttpResponse]:
    @wraps(view)
    def respond(request: HttpRequest, mode: str) -> HttpResponse:
        if mode not in channels:
            raise Http404
        if not (visitor := _visitor(request)):
            return JsonResponse({"error": "Reload the page: it needs its cookie."}, status=403)
        try:
            return JsonResponse(view(request, channels[mode], f"web:{mode}:{visitor}", visitor))
        except InvalidValue as error:
            return JsonResponse({"error": str(error)}, status=400)
        except (QueueFull, StoreUnavailable) as error:
            return JsonResponse({"error": f"{type(error).__name__}: try again."}, status=503)

    return respond


@api
def feed(
    request: HttpRequest, channel: Channel[Ticket], conversation: str, visitor: str
) -> dict[str, object]:
    lines = Line.objects.filter(conversation=conversation).order_by("-id")[:300]
    ticket = channel.thread(conversation).state()
    return {
        "lines": list(lines.values("id", "event_id", "kind", "text", "outcome", "buttons"))[::-1],
        "state": ticket and ticket.model_dump(),
        "refunds": Refund.objects.filter(conversation__endswith=f":{visitor}").count(),
    }


@require_POST
@api
def send(
    request: HttpRequest, channel: Channel[Ticket], conversation: str, visitor: str
) -> dict[str, object]:
    text = request.POST.get("text", "")
    if not 0 < len(text) <= MAX_TEXT:
        raise InvalidValue(f"A message has 1 to {MAX_TEXT:,} characters. This has {len(text):,}.")
    message = Message(
        id=_event_id(request), conversation=conversation, text=text, actor=visitor, is_mention=True
    )
    return _dispatch(channel, message)


@require_POST
@api
def click(
    request: HttpRequest, channel: Channel[Ticket], conversation: str, visitor: str
) -> dict[str, object]:
    stranger, choice = "stranger" in request.POST, request.POST.get("choice", "")[:20]
    event = Click(
        id=_event_id(request),
        conversation=conversation,
        token=request.POST.get("token", ""),
        actor="a stranger" if stranger else visitor,
        data=f"{'A stranger' if stranger else 'You'}: {choice}",
    )
    return _dispatch(channel, event)


@require_POST
@api
def stop(
    request: HttpRequest, channel: Channel[Ticket], conversation: str, visitor: str
) -> dict[str, object]:
    text = "Stopped." if (stopped := channel.cancel(conversation)) else "There was nothing to stop."
    show_note(conversation, text)
    return {"stopped": stopped}


def _event_id(request: HttpRequest) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", id_ := request.POST.get("id", ""), re.ASCII):
        raise InvalidValue("id must be 1 to 64 letters, digits or dashes.")
    return id_


def _dispatch(channel: Channel[Ticket], event: Message | Click) -> dict[str, object]:
    outcome = channel.dispatch(event)  # First, so that whatever the page shows is answered.
    show_event(event, outcome)
    return {"outcome": outcome}

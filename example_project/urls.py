from django.contrib import admin
from django.contrib.staticfiles.views import serve
from django.urls import path

from chat_state.contrib import web
from example_project.support import views, webhooks
from example_project.support.bots import channels

urlpatterns = [
    path("", views.page),
    *(
        path(f"chat/{mode}/", web.urls(each, identify=web.visitor))
        for mode, each in channels.items()
    ),
    path("shipping/", views.shipping),
    path("refunds/", views.refunds),
    path("pay-out/", views.pay_out),
    path("new-visitor/", views.new_visitor),
    path("kill/", views.kill),
    path("admin/", admin.site.urls),
    # A real site serves these from its web server.
    path("static/<path:path>", serve, {"insecure": True}),
    *webhooks.urlpatterns,
]

from django.contrib import admin
from django.contrib.staticfiles.views import serve
from django.urls import path

from example_project.support import views, webhooks

urlpatterns = [
    path("", views.page),
    path("api/<mode>/", views.feed),
    path("api/<mode>/message/", views.send),
    path("api/<mode>/click/", views.click),
    path("api/<mode>/stop/", views.stop),
    path("admin/", admin.site.urls),
    # A real site serves these from its web server.
    path("static/<path:path>", serve, {"insecure": True}),
    *webhooks.urlpatterns,
]

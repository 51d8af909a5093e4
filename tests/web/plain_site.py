"""A site with sessions, whose bot needs no model. A message says what the bot is to do."""

import threading
from socketserver import BaseServer
from time import sleep
from wsgiref.simple_server import WSGIServer, make_server

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

from chat_state import Channel, StoreConfig, TranscriptsConfig
from chat_state.contrib import web
from chat_state.contrib.pages import sign_out
from chat_state.exceptions import RetryLater
from tests.support.processes import Tape


def member_middleware(get_response):
    def middleware(request):
        request.member = request.session.get("member") or request.headers.get("X-User")
        return get_response(request)

    return middleware


wsgi, asgi = get_wsgi_application(), get_asgi_application()
sign_out.CHECK_EVERY = getattr(settings, "CHECK_EVERY", sign_out.CHECK_EVERY)
store = StoreConfig(concurrency="serial", transcripts=TranscriptsConfig())
bot = Channel("bot", delivery="background", store=store)


@bot.on_message
def answer(thread, message):
    def words():
        yield "One"
        while not Tape(settings.TAPE).read("go on"):
            sleep(0.1)
        yield " two"

    if message.text == "away":
        raise RetryLater(600)
    thread.reply(words())


def sign_in(request, name):
    request.session["member"] = name
    return HttpResponse(request.session.save() or request.session.session_key)


def serve_in_a_pool(port, size):
    """As a server that we know nothing of."""

    def application(environ, start_response):
        return wsgi(environ | {"wsgi.multithread": True}, start_response)

    WSGIServer.request_queue_size = 100
    server = make_server("127.0.0.1", port, application)

    def work():
        while True:
            BaseServer.process_request(server, *server.get_request())

    for _ in range(size):
        threading.Thread(target=work).start()
    threading.Event().wait()


urlpatterns = [
    path("", lambda request: HttpResponse(threading.active_count())),
    path("in/<name>", sign_in),
    path("out", lambda request: HttpResponse(request.session.flush())),
    path("chat/", web.urls(bot, identify=lambda request: request.member)),
]

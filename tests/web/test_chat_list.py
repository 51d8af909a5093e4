"""The routes under ``chats``, and a message's context."""

import pytest
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.urls import reverse

from chat_state import Notice, Retry, signals
from chat_state.contrib.pages import past_chats
from tests.support.events import mention
from tests.web.pages import User, said, text


@pytest.fixture
def make_bot(make_site):
    def make(urls=None, **options):
        bot = make_site(urls, delivery="inline", **options)
        bot.contexts = []

        @bot.on_message
        def answer(thread, message):
            bot.contexts.append(thread.context)
            thread.reply(f"Heard {message.text}")

        return bot

    return make


@pytest.fixture
def given():
    heard = []

    def hear(sender, conversation, entry, score, comment, **more):
        heard.append((conversation, entry.text, score, comment))

    signals.feedback_given.connect(hear)
    yield heard
    signals.feedback_given.disconnect(hear)


def listed(user, **query):
    return user.client.get("/chat/chats", query).json()


def titles(user, **query):
    return {chat["id"]: chat["title"] for chat in listed(user, **query)["chats"]}


def rate(user, id_, score, **more):
    return user.post(f"chats/{user.chat}/feedback", {"id": id_, "score": score, **more})


def test_an_actor_gets_their_own_chats_in_pages(make_bot, ann, monkeypatch):
    monkeypatch.setattr(past_chats, "PAGE_SIZE", 2)
    make_bot(identify_user=lambda event: "one user for all actors")
    for name in ("a", "b:1", "c", "ü"):
        User(chat=name).send("Hello")
    User("ann:b", "1").send("Other")
    first = listed(ann)
    second = listed(ann, before=first["next"])
    assert [chat["id"] for chat in first["chats"] + second["chats"]] == ["ü", "c", "b:1", "a"]
    assert second["next"] is None and first["chats"][0].keys() == {"id", "title", "updated_at"}
    assert (titles(User("ann:b")), titles(ann, search="other")) == ({"1": "Other"}, {})
    assert ann.client.get("/chat/chats", {"before": "1.0-' OR 1"}).status_code == 400


def test_rename_search_and_delete(make_bot, ann, raw):
    make_bot()
    ann.send("Secret"), User(chat="d").send("Kept")
    assert ann.post("chats/c/title", {"title": " <b>Wilt</b> "}).json() == {"title": "<b>Wilt</b>"}
    assert titles(ann, search="WILT") == titles(ann, search="heard secret") == {"c": "<b>Wilt</b>"}
    assert ann.post("chats/c/title", {"title": "x" * 501}).status_code == 400
    assert ann.post("chats/c/delete").status_code == 200
    assert (titles(ann), ann.history()) == ({"d": "Kept"}, [])
    assert "Secret" not in raw() and "Wilt" not in raw()  # Other tests' rows are there too.


def test_a_search_does_not_tell_what_a_question_hides(make_site, ann):
    bot = make_site(delivery="inline")

    @bot.on_message
    def ask(thread, message):
        buttons = thread.approval("pay", 1, choices=["approve", "deny"], allowed=["boss"])
        thread.reply("May I pay account 4711?", buttons=buttons)
        thread.transcript.append("Account 4712", "system")

    ann.send("Pay")
    assert titles(ann, search="4711") == titles(ann, search="4712") == {}


def test_another_user_learns_and_changes_nothing(make_bot, ann, given):
    make_bot()
    ann.send("Hello")
    answer, bob, nobody = ann.get().json()[1]["id"], User("bob"), User("")
    bodies = {"title": {"title": "x"}, "delete": {}, "feedback": {"id": answer, "score": 1}}
    for route, body in bodies.items():
        taken, free = (bob.post(f"chats/{name}/{route}", body) for name in ("c", "unknown"))
        assert (taken.status_code, taken.content) == (404, free.content)
        assert nobody.post(f"chats/c/{route}", body).status_code == 403
    assert nobody.client.get("/chat/chats").status_code == 403
    assert (titles(bob), titles(ann), given) == ({}, {"c": "Hello"}, [])


def test_feedback_is_kept_with_its_reply_and_reported_once(
    make_bot, ann, given, raw, use_keys, new_key
):
    use_keys(new_key())
    bot = make_bot()
    ann.send("a"), ann.send("b")
    answer, reply = ann.get().json()[1]["id"], ann.page()["order"][3].removeprefix("bot:")
    for _ in range(2):
        assert rate(ann, answer, -1, comment="Too short").status_code == 200
    rate(ann, reply, 1)
    assert given == [(ann.key, "Heard a", -1, "Too short"), (ann.key, "Heard b", 1, "")]
    assert [m.get("metadata") for m in ann.get().json()[1::2]] == [{"score": -1}, {"score": 1}]
    assert [item.get("score") for item in ann.page()["changed"]] == [None, -1, None, 1]
    assert "Too short" not in raw()
    assert bot.export_user("web:ann")["transcripts"][1]["comment"] == "Too short"
    rate(ann, answer, None)
    entry = bot.transcripts.list("web:ann")[1]
    assert (entry.score, entry.comment, given[-1][2]) == (None, "", None)


def test_bad_feedback_is_refused(make_bot, ann, given):
    make_bot()
    ann.send("a")
    answer = ann.get().json()[1]["id"]
    assert [rate(ann, answer, s).status_code for s in (0, 2, True, "1", 1.5)] == [400] * 5
    assert rate(ann, answer, 1, comment="x" * 5001).status_code == 400
    assert (rate(ann, "a", 1).status_code, given) == (404, [])


def test_context_gets_the_request_and_each_clients_own_fields(make_bot, ann):
    bot = make_bot({"context": lambda request, sent: [request.headers["X-User"], sent]})
    text(ann.ai(said("a") | {"metadata": {"page": 1}}, model="small", trigger="submit-message"))
    own = {"forwardedProps": {"a": 1}, "context": [{"value": "v"}], "state": {"b": 2}}
    message = {"id": "b", "role": "user", "content": "b"}
    text(ann.post("ag-ui", {"threadId": "c", "runId": "1", "messages": [message], **own}))
    ann.send("c", fields={"page": "/orders"}), ann.send("c", fields={"page": "/again"}, again=True)
    sent = [{"model": "small", "metadata": {"page": 1}}, own, {"page": "/orders"}]
    assert bot.contexts == [["ann", each] for each in (*sent, {"page": "/again"})]


def test_a_context_that_fails_stores_nothing(make_bot, ann):
    def context(request, sent):
        if "org" in sent:
            raise PermissionDenied
        return object()

    bot = make_bot({"context": context})
    assert ann.send("a", fields={"org": "other"}).status_code == 403
    assert ann.send("a", fields={"size": float("nan")}).status_code == 400
    with pytest.raises(ImproperlyConfigured, match=r"context=.*not JSON"):
        ann.send("a")
    assert (bot.contexts, ann.history()) == ([], [])


@pytest.mark.backends("memory")
def test_routes_have_names(make_bot):
    bot = make_bot()
    assert reverse(f"chat_state-{bot.name}-feedback", args=["c"]) == "/chat/chats/c/feedback"


def test_a_key_that_only_starts_as_an_actors_is_not_theirs(make_bot):
    make_bot().dispatch(mention("Private", conversation="web:42", actor="bob"))
    assert titles(User("42")) == {}


def test_a_context_can_refuse_a_retry(make_site, ann):
    is_refused = []

    def context(request, sent):
        if is_refused:
            raise PermissionDenied

    bot = make_site({"context": context}, delivery="inline", retry=Retry(attempts=1))
    bot.on_message(lambda thread, message: 1 / 0)
    ann.send("a"), is_refused.append(True)
    assert (ann.send("a", again=True).status_code, bot.failed()[0].attempt) == (403, 1)


def test_export_and_erasure_reach_a_chat_that_only_the_site_has_written_in(make_bot):
    bot, ann = make_bot(), User("a:nn", "news")
    bot.on_notice("ship")(lambda thread, notice: thread.reply("Shipped"))
    for user in (ann, bob := User("bob", "news")):
        bot.dispatch(Notice(id="1", conversation=user.key, name="ship"))
    ann.post("chats/news/title", {"title": "Parcels"})
    assert [chat["title"] for chat in bot.export_user("web:a:nn")["chats"]] == ["Parcels"]
    [exported] = bot.export_user("web:a:nn")["conversations"]
    assert (exported["conversation"], exported["transcripts"][0]["text"]) == (ann.key, "Shipped")
    bot.erase_user("web:a:nn")
    assert ([*bot.conversations()], bob.history()) == ([bob.key], ["Shipped"])


def test_an_erasure_leaves_the_actors_chats_that_are_another_users(make_bot):
    bot = make_bot(identify_user=lambda event: event.actor and event.conversation[-1])
    bot.on_notice("ship")(lambda thread, notice: thread.reply("Shipped"))
    first, second = User(chat="1"), User(chat="2")
    bot.dispatch(Notice(id="1", conversation=second.key, name="ship"))
    first.send("a"), second.send("b"), bot.erase_user("1")
    assert (first.history(), second.history()) == ([], ["Shipped", "b", "Heard b"])


def test_a_user_id_of_the_sites_own_is_not_taken_for_an_actor(make_bot):
    bot, other = make_bot(identify_user=lambda event: {"3": "web:7"}.get(event.actor)), User("7")
    bot.on_notice("ship")(lambda thread, notice: thread.reply("Shipped"))
    User("3").send("a"), bot.dispatch(Notice(id="1", conversation=other.key, name="ship"))
    assert "Shipped" not in str(bot.export_user("web:7"))
    bot.erase_user("web:7")
    assert other.history() == ["Shipped"]


def test_an_erasure_leaves_a_group_whose_key_looks_like_the_users_chat(make_bot):
    (bot := make_bot()).dispatch(mention("Hi", conversation="web:7:room", actor="bob"))
    bot.erase_user("web:7")
    assert [entry.text for entry in bot.transcripts.list("web:bob")][:1] == ["Hi"]

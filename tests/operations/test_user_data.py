import io
import json
import subprocess
import sys
from contextlib import suppress

import pytest
from django.apps import apps
from django.core.management import call_command

from chat_state import TranscriptsConfig, get_store
from chat_state.exceptions import LeaseLost
from chat_state.runtime import registry
from chat_state.stores import MemoryStore
from tests.support.backends import DATABASES, store_setting
from tests.support.events import click, mention, texts


def command(*arguments):
    call_command(*arguments, stdout=(out := io.StringIO()))
    return out.getvalue()


def everything_stored(backend, store):
    if backend in DATABASES:
        tables = apps.get_app_config("chat_state").get_models()
        return str([list(table.objects.using(store.using).values()) for table in tables])
    if backend == "redis":
        from django_redis import get_redis_connection

        client = get_redis_connection("chat_state")
        keys = list(client.scan_iter(f"{store.key_prefix}:*"))
        return str([client.hgetall(key) for key in keys if client.type(key) == b"hash"])
    return str(store._values) if backend == "memory" else str(store.dump())


@pytest.fixture
def secret(store):
    return f"secret of {store.key_prefix}"


@pytest.fixture
def bot(make_channel, secret):
    """U1's secret is in a transcript, a failed turn, a step, an action and the boss's click."""
    channel = make_channel(transcripts=TranscriptsConfig())
    channel.tokens = {}

    @channel.on_message
    def answer(thread, message):
        thread.once("draft", lambda: f"about {message.text}")
        channel.tokens[message.actor] = thread.approval(
            "refund", message.text, choices=["yes"], allowed=["boss"]
        )["yes"]
        raise ValueError(message.text)

    @channel.on_action("refund")
    def refund(thread, action):
        raise ValueError(action.data)

    with suppress(ValueError):
        channel.dispatch(mention(secret, id="1"))
    with suppress(ValueError):
        channel.dispatch(mention("kept", actor="U2"))
    with suppress(ValueError):
        channel.dispatch(click(channel.tokens["U1"], actor="boss"))
    return channel


def test_an_export_has_the_users_data_and_no_token_or_other_users(bot, secret):
    output = command("export_chat_user", "web:U1")
    [streamed] = json.loads(output)["channels"]
    assert bot.export_user("web:U1") == streamed | {"user_id": "web:U1"}
    assert [entry["text"] for entry in streamed["transcripts"]] == [secret]
    [own] = [turn for turn in streamed["turns"] if "event" in turn]
    assert (own["event"]["text"], f"about {secret}" in own["steps"]) == (secret, True)
    assert [(each["data"], each["decided_by"]) for each in streamed["actions"]] == [
        (secret, "boss")
    ]
    assert "kept" not in output
    assert bot.tokens["U1"] not in output + command("export_chat_user", "web:boss")


def test_the_export_of_a_decider_has_the_decision_but_not_what_it_was_about(bot, secret):
    export = bot.export_user("web:boss")
    assert [action["choice"] for action in export["actions"]] == ["yes"]
    assert secret not in json.dumps(export)


@pytest.mark.parametrize("name", ["export_chat_user", "erase_chat_user"])
def test_a_command_says_so_if_an_id_lacks_its_platform(bot, capsys, name):
    command(name, "U1", "--channel", "bot")
    assert "as in web:U1." in capsys.readouterr().err
    command(name, "web:U1", "--channel", "bot")
    assert not capsys.readouterr().err


def test_after_erasure_nothing_holds_the_users_text(bot, backend, store, secret):
    assert secret in everything_stored(backend, store)
    assert "bot: transcripts: 1, turns: 2, actions: 1" in command("erase_chat_user", "web:U1")
    assert secret not in everything_stored(backend, store)
    assert bot.dispatch(mention(secret, id="1")) == "duplicate"
    assert [turn.event.text for turn in bot.failed()] == ["kept"]
    assert texts(bot.transcripts.list("web:U2")) == ["kept"]


def test_erasing_a_decider_keeps_the_decision(bot):
    # The one that they decided, and another that they might have.
    assert bot.erase_user("web:boss") == {"transcripts": 0, "turns": 1, "actions": 2}
    [action] = bot.export_user("web:U1")["actions"]
    assert (action["choice"], action["decided_by"]) == ("yes", None)
    assert bot.dispatch(click(bot.tokens["U1"], actor="boss")) == "forbidden"


def test_erasure_fences_off_a_running_turn(make_channel, gate):
    channel = make_channel(concurrency="serial", transcripts=TranscriptsConfig())

    @channel.on_message
    def answer(thread, message):
        if message.actor == "U1":
            gate.wait()
        thread.transcript.append("reply")

    with gate.holding(channel, mention()) as running:
        channel.dispatch(mention("theirs", actor="U2"))
        assert channel.erase_user("web:U1")["turns"] == 1
        assert texts(channel.transcripts.list("web:U2")) == ["theirs", "reply"]
    assert isinstance(running.exception(), LeaseLost)
    assert (channel.resume(), channel.transcripts.list("web:U1")) == (0, [])


@pytest.mark.backends("sqlite")
def test_a_removed_channel_can_still_be_erased(bot, make_channel, backend, store, secret):
    del registry.channels["bot"]
    make_channel("successor")
    command("erase_chat_user", "web:U1", "--channel", "bot")
    assert secret not in everything_stored(backend, store)


@pytest.mark.backends("postgres", "redis")
def test_the_commands_reach_the_store_that_a_channel_has_left(
    bot, make_channel, backend, store, secret, settings
):
    settings.CHAT_STATE = dict.fromkeys(("old", "same"), store_setting(backend, store.key_prefix))
    assert len(json.loads(command("export_chat_user", "web:U1"))["channels"]) == 1
    moved = make_channel(adapter=MemoryStore(), transcripts=TranscriptsConfig())
    moved.thread("c", user_id="web:U1").transcript.append("new")
    channels = json.loads(command("export_chat_user", "web:U1"))["channels"]
    assert [each["transcripts"][0]["text"] for each in channels] == ["new", secret]
    assert command("erase_chat_user", "web:U1").count("transcripts: 1") == 2
    assert secret not in everything_stored(backend, store)
    assert len(command("erase_chat_user", "web:U1").splitlines()) == 1


@pytest.mark.backends("postgres")
def test_in_the_store_that_a_channel_has_left_its_own_ids_name_no_actor(
    make_channel, backend, store, settings
):
    settings.CHAT_STATE = {"old": store_setting(backend, store.key_prefix)}
    own_ids = {"identify_user": lambda event: f"web:customer of {event.actor}"}
    make_channel(**own_ids).thread("c", user_id="other").callback("go", 1, allowed=["U1"])
    make_channel(adapter=MemoryStore(), **own_ids)
    assert "earlier store" not in command("erase_chat_user", "web:U1")
    make_channel(adapter=MemoryStore())
    assert "actions: 1" in command("erase_chat_user", "web:U1")


SITE_WITHOUT_TABLES = """
import django, django.conf, django.core.management as commands
from cryptography.fernet import Fernet
django.conf.settings.configure(INSTALLED_APPS=["chat_state"], DATABASES=%s)
django.conf.settings.CHAT_STATE_ENCRYPTION_KEYS = [Fernet.generate_key().decode()]
import chat_state.tasks  # Celery may do this before the apps are loaded.
django.setup()
from chat_state import Channel, StoreConfig, TranscriptsConfig, stores
for name in "ab":
    store = StoreConfig(adapter=stores.MemoryStore(), transcripts=TranscriptsConfig())
    Channel(name, store=store).thread("c", user_id="web:U1").transcript.append("words")
for name in ("encrypt_chat_state", "cleanup_expired", "chat_state_status"):
    commands.call_command(name)
for name in ("export_chat_user", "erase_chat_user"):
    commands.call_command(name, "web:U1")
"""


@pytest.mark.parametrize(
    "databases", [{}, {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}]
)
def test_the_commands_pass_over_an_unnamed_default_store_that_has_no_tables(databases):
    said = subprocess.check_output(
        [sys.executable, "-c", SITE_WITHOUT_TABLES % databases], text=True
    )
    assert (said.count("words"), said.count("transcripts: 1")) == (2, 2)


@pytest.mark.backends("sqlite")
def test_a_router_that_forbids_migrations_hides_no_store(make_channel, settings):
    class Router:
        def allow_migrate(self, db, app_label, **hints):
            return False

    bot = make_channel("unnamed default", adapter=get_store(), transcripts=TranscriptsConfig())
    bot.thread("c", user_id="web:U1").transcript.append("words")
    registry.channels.clear()
    settings.DATABASE_ROUTERS = [Router()]
    assert "transcripts: 1" in command("erase_chat_user", "web:U1", "--channel", bot.name)


@pytest.mark.parametrize("name", ["export_chat_user", "erase_chat_user"])
def test_a_command_says_so_if_no_channel_has_the_name(bot, capsys, name):
    command(name, "web:U1", "--channel", "bto")
    assert "No bots.py defines the channel 'bto'" in capsys.readouterr().err


@pytest.mark.parametrize("user_id", ["web:U1", "17"])
def test_erasure_takes_the_user_out_of_allowed_lists(make_channel, store, user_id):
    options = {"identify_user": lambda event: "17"} if user_id == "17" else {}
    channel = make_channel(transcripts=TranscriptsConfig(), **options)
    channel.on_message(lambda thread, message: None), channel.on_action("go")(lambda t, a: None)
    channel.dispatch(mention())
    shared, alone, elsewhere = (
        channel.thread("c", user_id="other", platform=platform).callback("go", 1, allowed=allowed)
        for platform, allowed in [("web", ["U1", "U2"]), (None, ["U1"]), ("slack", ["U1"])]
    )
    assert channel.erase_user(user_id)["actions"] == 2
    [left] = store.storage.actions.allowing(channel.scope, "U1")
    assert '"slack"' in left.terms
    clicks = [
        click(shared),
        click(alone),
        click(shared, actor="U2"),
        click(elsewhere, platform="slack"),
    ]
    assert [channel.dispatch(each) for each in clicks] == ["forbidden"] * 2 + ["handled"] * 2

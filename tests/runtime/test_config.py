import inspect
from datetime import timedelta

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings

from chat_state import Channel, StoreConfig, Thread, TranscriptsConfig, get_store
from chat_state.runtime.policy.modes import MODES
from chat_state.runtime.transcripts import ThreadTranscript, Transcripts
from chat_state.stores import DatabaseStore, MemoryStore, StateStore
from tests.support.events import mention

MEMORY = {"default": {"BACKEND": "chat_state.stores.MemoryStore"}}


async def async_factory(conversation):
    pass


def test_the_defaults():
    config = StoreConfig()
    assert (config.concurrency, config.rules.mode.name, config.transcripts) == ("parallel",) * 2 + (
        None,
    )
    assert config.rules[3:9] == (60, 300, 900, 1000, None, timedelta(days=7).total_seconds())
    assert isinstance(Channel("bot").store, DatabaseStore)
    assert get_store().key_prefix == "chat_state"


@pytest.mark.parametrize(
    "option",
    [
        {"adapter": MemoryStore},
        {"state": object()},
        {"state": Channel},
        {"transcripts": True},
        {"concurrency": "queue"},
        {"on_lock_conflict": "wait"},
        {"on_lock_conflict": lambda message: "drop"},
        {"lock_ttl": None},
        {"lock_ttl": 0},
        {"dedup_ttl": -1},
        {"turn_timeout": float("nan")},
        {"action_retention": "7d"},
        {"failed_retention": timedelta(0)},
        {"max_pending": 0},
        {"retry": 3},
    ],
)
def test_a_wrong_store_option_is_named(option):
    with pytest.raises(ImproperlyConfigured, match=next(iter(option))):
        StoreConfig(**option)


@pytest.mark.parametrize("option", [{"retention": 0}, {"max_per_user": 1.5}])
def test_a_wrong_transcripts_option_is_named(option):
    with pytest.raises(ImproperlyConfigured, match=next(iter(option))):
        TranscriptsConfig(**option)


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ({"store": MemoryStore()}, "store"),
        ({"store": StoreConfig(adapter="nowhere")}, "adapter"),
        ({"identify_user": "email"}, "identify_user"),
        ({"delivery": "rq"}, "delivery"),
        ({"agent": object()}, "agent"),
        ({"agent": async_factory}, "agent"),
        ({"agent": lambda: None}, "agent"),
    ],
)
def test_a_wrong_channel_option_is_named(option, named):
    with pytest.raises(ImproperlyConfigured, match=named):
        Channel("bot", **option)


def test_names_and_handlers_are_unique_and_handlers_take_two_arguments():
    channel = Channel("bot")
    channel.on_message(lambda thread, message: None)
    for wrong in (
        lambda: Channel("bot"),
        lambda: channel.on_message(lambda thread, message: None),
        lambda: channel.on_mention(lambda message: None),
        lambda: channel.on_action(lambda thread, action: None),
    ):
        with pytest.raises(ImproperlyConfigured):
            wrong()


@pytest.mark.parametrize(("old", "mode"), [("drop", "drop"), ("force", "parallel")])
def test_the_old_spellings_count_only_without_concurrency(old, mode):
    with pytest.deprecated_call():
        assert StoreConfig(on_lock_conflict=old).rules.mode.name == mode
    for given in ("serial", "parallel"):
        assert StoreConfig(on_lock_conflict=old, concurrency=given).rules[:2] == (
            MODES[given],
            None,
        )


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ({}, "BACKEND"),
        ({"BACKEND": "no.Such"}, "BACKEND"),
        ({"BACKEND": "builtins.dict"}, "StateStore"),
        (MEMORY["default"] | {"OPTION": {}}, "OPTION"),
        (MEMORY["default"] | {"OPTIONS": {"prefix": "a"}}, "prefix"),
        (MEMORY["default"] | {"OPTIONS": {"key_prefix": ""}}, "key_prefix"),
        ({"BACKEND": "chat_state.stores.DatabaseStore", "OPTIONS": {"using": "x"}}, "using"),
    ],
)
def test_a_wrong_setting_fails_the_system_check(entry, named):
    with override_settings(CHAT_STATE={"default": entry}):
        [error] = checks.run_checks(tags=["chat_state"])
    assert (error.id, named in error.msg) == ("chat_state.E001", True)


@override_settings(CHAT_STATE=MEMORY)
def test_deploy_checks_object_to_the_memory_store():
    pytest.importorskip("celery")
    Channel("bot", delivery="celery")
    assert checks.run_checks(tags=["chat_state"]) == []
    found = checks.run_checks(tags=["chat_state"], include_deployment_checks=True)
    assert [message.id for message in found] == ["chat_state.W001", "chat_state.E006"]


class Agent:
    def __init__(self, conversation=None):
        self.conversation = conversation

    def clone(self):
        return Agent("cloned")


@pytest.mark.backends("memory")
@pytest.mark.parametrize(("agent", "made_for"), [(Agent, "c"), (Agent(), "cloned")])
def test_each_turn_has_its_own_agent(make_channel, agent, made_for):
    channel, agents = make_channel(agent=agent), []
    channel.on_message(lambda thread, message: agents.extend([thread.agent, thread.agent]))
    channel.dispatch(mention("a"))
    channel.dispatch(mention("b"))
    assert agents[0] is agents[1] is not agents[2] is not agent
    assert agents[0].conversation == made_for


@pytest.mark.parametrize("kind", [StateStore, Channel, Thread, Transcripts, ThreadTranscript])
def test_each_call_that_does_io_has_an_async_twin_with_the_same_parameters(kind):
    without = {"on_message", "on_mention", "on_action", "on_failure", "on_timer", "thread"}
    without |= {"sweep", "now", "can_renew", "check", "add_outlet", "on_notice", "rewrite_values"}
    without |= {"release_listed_lock"}
    methods = dict(inspect.getmembers(kind, inspect.isfunction))
    for name, method in methods.items():
        if name[0] != "_" and name not in without and name[1:] not in methods:
            twin = inspect.signature(methods[f"a{name}"])
            assert list(twin.parameters) == list(inspect.signature(method).parameters)


@pytest.mark.parametrize(
    "setting",
    [
        {"CHAT_STATE_THREADS": {"backgrund": 4}},
        {"CHAT_STATE_SHUTDOWN_GRACE": "soon"},
        {"CHAT_STATE_AUTO_RESUME": "False"},
    ],
)
def test_a_wrong_setting_fails_a_check(setting):
    from django.test import override_settings

    from chat_state.checks import check_settings

    with override_settings(**setting):
        assert [error.id for error in check_settings()] == ["chat_state.E009"]

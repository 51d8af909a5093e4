import re

import pytest
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings

from chat_state import TranscriptsConfig
from chat_state.exceptions import StoreUnavailable
from chat_state.runtime.upkeep.sweeps import sweep
from chat_state.testing.helpers import outlast, wait_until
from tests.support import backends
from tests.support.events import click, mention
from tests.support.processes import ROOT
from tests.support.servers import Redis, free_port

pytestmark = [pytest.mark.backends("redis"), pytest.mark.usefixtures("backend")]


def redis_store(**options):
    from chat_state.stores import RedisStore

    return RedisStore(**options)


def caches(**aliases):
    return override_settings(CACHES={"default": settings.CACHES["default"], **aliases})


def found(*, deploy=False):
    return [message.id for message in redis_store().check(deploy=deploy)]


def test_a_missing_or_foreign_alias_is_an_error():
    for aliases in ({}, {"chat_state": settings.CACHES["default"]}):
        with caches(**aliases):
            assert found() == ["chat_state.E003"]
            with pytest.raises(ImproperlyConfigured, match="CACHES"):
                redis_store().get("k")


def test_a_shard_client_is_an_error():
    sharded = {"OPTIONS": {"CLIENT_CLASS": "django_redis.client.ShardClient"}}
    with caches(chat_state=settings.CACHES["chat_state"] | sharded):
        assert found() == ["chat_state.E004"]


@pytest.mark.parametrize(
    ("other", "shared"),
    [
        ("redis://localhost:7777", True),
        ("redis://:secret@127.0.0.1:7777?db=0", True),
        (["redis://127.0.0.1:7778/0", "redis://127.0.0.1:7777/0"], True),
        ("redis://127.0.0.1:7777/1", False),
    ],
)
def test_a_database_that_another_cache_could_flush_is_an_error(other, shared):
    theirs = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": other}
    with caches(chat_state=backends.redis_cache("redis://127.0.0.1:7777/0"), other=theirs):
        assert found() == ["chat_state.E005"] * shared


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("--appendonly", "yes"), []),
        (("--maxmemory-policy", "volatile-lru"), ["chat_state.W002", "chat_state.W003"]),
    ],
)
def test_deploy_checks_read_the_server(options, expected):
    with Redis(*options) as server, caches(chat_state=backends.redis_cache(server.url)):
        assert found(deploy=True) == expected


def test_an_outage_is_no_duplicate_even_with_ignore_exceptions():
    down = backends.redis_cache(f"redis://127.0.0.1:{free_port()}/0")
    with caches(chat_state=down | {"OPTIONS": {"IGNORE_EXCEPTIONS": True}}):
        with pytest.raises(StoreUnavailable):
            redis_store().set_if_absent("k", 1)
        assert found(deploy=True) == ["chat_state.W004"]


@pytest.mark.parametrize("protocol", [2, 3])
def test_all_but_the_formats_mark_expires_without_listing_keys(make_channel, protocol):
    from django_redis import get_redis_connection

    pool = {"CONNECTION_POOL_KWARGS": {"decode_responses": True, "protocol": protocol}}
    with Redis() as server:
        with caches(chat_state=backends.redis_cache(server.url) | {"OPTIONS": pool}):
            store, client = redis_store(), get_redis_connection("chat_state")
            brief = {"dedup_ttl": 0.2, "action_retention": 1, "failed_retention": 0.2}
            channel = make_channel(adapter=store, transcripts=TranscriptsConfig(0.2), **brief)
            tokens = {}
            channel.on_message(lambda t, m: tokens.update(t.approval("a", 1, choices=["yes"])))
            assert channel.resume() == 0  # A store's first use looks for an earlier release's keys.
            marks = set(client.keys())
            client.config_resetstat()
            channel.dispatch(mention())
            with pytest.raises(Exception, match="no on_action"):
                channel.dispatch(click(tokens["yes"]))
            assert channel.export_user("web:U1")["actions"]
            wait_until(lambda: store.cleanup_expired() and client.dbsize() == len(marks))
            assert {key.split(":")[1] for key in marks} == {"job"}
        assert not {"cmdstat_keys", "cmdstat_scan"} & {*client.info("commandstats")}


@pytest.mark.parametrize(
    ("key_prefix", "expected"),
    [("chat_state", ["chat_state.E008"]), ("bot", ["chat_state.W005"]), ("bot:staging", [])],
)
def test_a_caches_key_prefix_is_not_taken_for_ours(key_prefix, expected):
    with caches(chat_state=settings.CACHES["chat_state"] | {"KEY_PREFIX": "staging"}):
        assert [
            each.id for each in redis_store(key_prefix=key_prefix).check(deploy=False)
        ] == expected


def test_a_full_server_can_still_be_emptied(make_channel):
    from django_redis import get_redis_connection

    with Redis() as server, caches(chat_state=backends.redis_cache(server.url)):
        store, client = redis_store(), get_redis_connection("chat_state")
        channel = make_channel(adapter=store, transcripts=TranscriptsConfig(), failed_retention=600)
        brief = make_channel("brief", adapter=store, failed_retention=0.05)
        for each, actor in ((channel, "U1"), (channel, "U2"), (brief, "U3")):
            each.on_message(fail)
            with pytest.raises(ZeroDivisionError):
                each.dispatch(mention(actor, actor=actor))
        outlast(store)
        client.config_set("maxmemory", 1)
        with pytest.raises(StoreUnavailable, match="memory"):
            channel.dispatch(mention("one more"))
        assert channel.discard(channel.failed()[0].turn_id)
        assert channel.erase_user("web:U2") == {"transcripts": 1, "turns": 1, "actions": 1}
        assert sweep(store, "cleanup_expired")["turns"] == 1


def fail(thread, message):
    thread.callback("more", None)
    raise ZeroDivisionError


def lets_a_bot_run(make_channel, store):
    bot = make_channel(adapter=store, transcripts=TranscriptsConfig())
    bot.on_message(lambda thread, message: thread.approval("a", 1, choices=["y"], timeout=9))
    return bot.dispatch(mention()) == "handled" and bot.erase_conversation("c")["timers"] == 1


def deploy_errors(store):
    return {each.id: each.msg for each in store.check(deploy=True) if each.is_serious()}


def test_a_cluster_is_named_by_the_check_and_by_a_dispatch(make_channel):
    cluster = ("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    with Redis(*cluster) as server, caches(chat_state=backends.redis_cache(server.url)):
        assert list(deploy_errors(redis_store())) == ["chat_state.E010"]
        with pytest.raises(StoreUnavailable, match="is a cluster"):
            lets_a_bot_run(make_channel, redis_store())


@pytest.mark.parametrize("change", ["", "-time", "-zcard", "-@scripting"])
def test_the_documented_acl_is_enough_and_what_one_lacks_is_named(make_channel, change):
    import redis

    [rules] = re.findall(r"^ACL SETUSER .*", (ROOT / "docs/production.md").read_text(), re.M)
    with Redis("--appendonly", "no") as server:
        redis.Redis(port=server.port).execute_command(*rules.split(), *change.split())
        url = server.url.replace("//", "//bot:password@")
        with caches(chat_state=backends.redis_cache(url)):
            store = redis_store(key_prefix="chat_state")
            if not change:
                assert (deploy_errors(store), lets_a_bot_run(make_channel, store)) == ({}, True)
                return
            said = deploy_errors(store)["chat_state.E011"]
            assert change == "-@scripting" or said.endswith(f"refused {change[1:].upper()}.")
            with pytest.raises(StoreUnavailable, match="refuses its user a command"):
                lets_a_bot_run(make_channel, store)


def test_the_check_and_the_docs_list_every_command_that_is_sent():
    from chat_state.stores.redis.checks import COMMANDS

    source = "".join(
        path.read_text()
        for path in (ROOT / "chat_state/stores/redis").rglob("*")
        if path.suffix in (".py", ".lua") and path.name != "checks.py"
    )
    words = set(re.findall(r"""['"]([A-Z]{3,})['"]""", source))
    outside_scripts = {"EVAL", "EVALSHA", "INFO"}
    assert words - {"COUNT", "LIMIT", "WITHSCORES", "ACL", "MATCH", "KEEPTTL"} == {
        *COMMANDS,
        *outside_scripts,
    }
    page = (ROOT / "docs/production.md").read_text()
    assert [name for name in (*COMMANDS, *outside_scripts) if f"`{name}`" not in page] == []

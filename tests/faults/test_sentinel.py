"""Redis behind Sentinel. CI runs this on the oldest redis-py that we allow, and on the newest."""

import signal
from contextlib import suppress

import pytest
from django.conf import settings
from django.test import override_settings

from chat_state import stores
from chat_state.exceptions import StoreUnavailable
from chat_state.testing.helpers import wait_until
from tests.support import backends
from tests.support.events import mention
from tests.support.servers import Redis, Sentinel

pytestmark = [pytest.mark.backends("redis"), pytest.mark.usefixtures("backend")]


def client(server):
    from redis import Redis

    return Redis.from_url(server.url, decode_responses=True)


@pytest.fixture
def primary():
    with Redis("--repl-diskless-sync-delay", "0") as server:
        yield server


@pytest.fixture
def replica(primary):
    with Redis("--replicaof", "127.0.0.1", str(primary.port)) as server:
        wait_until(lambda: client(server).info("replication")["master_link_status"] == "up")
        yield server


@pytest.fixture
def sentinel(primary, replica):
    with Sentinel(primary) as server:
        yield server


def store_on(cache):
    # django-redis keeps a pool for each URL, so each test has a URL of its own.
    return override_settings(CACHES=settings.CACHES | {"own": cache})


@pytest.fixture
def store(sentinel):
    options = {
        "CLIENT_CLASS": "django_redis.client.SentinelClient",
        "CONNECTION_FACTORY": "django_redis.pool.SentinelConnectionFactory",
        "SENTINELS": [("127.0.0.1", sentinel.port)],
        "SOCKET_TIMEOUT": 0.5,
    }
    cache = backends.redis_cache(f"redis://main:{sentinel.port}/0") | {"OPTIONS": options}
    with (
        store_on(cache),
        override_settings(DJANGO_REDIS_CONNECTION_FACTORY=options["CONNECTION_FACTORY"]),
    ):
        yield stores.RedisStore(cache_alias="own")


def test_after_a_stall_nobody_gets_anothers_reply(make_channel, primary):
    channel = make_channel()
    for name in ("alice", "bob"):
        channel.thread(name).set_state(f"{name}'s secret")
    primary.send_signal(signal.SIGSTOP)
    with pytest.raises(StoreUnavailable):
        channel.thread("alice").state()
    primary.send_signal(signal.SIGCONT)
    assert [channel.thread("bob").state() for _ in range(3)] == ["bob's secret"] * 3


def test_a_turn_goes_on_through_a_failover(make_channel, primary, replica, sentinel):
    channel, replies = make_channel(), []

    def has_begun():
        with suppress(Exception):
            return client(sentinel).execute_command("SENTINEL", "FAILOVER", "main")

    def reply():
        replies.append(1)
        assert client(primary).set("barrier", 1) and wait_until(
            lambda: client(replica).get("barrier")
        )
        wait_until(has_begun)
        address = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")
        wait_until(lambda: str(replica.port) in str(client(sentinel).execute_command(*address)))
        client(primary).replicaof("127.0.0.1", replica.port)  # This leaves our connections open.

    channel.on_message(
        lambda thread, _: thread.set_state([thread.once("reply", reply), thread.attempt])
    )
    assert channel.dispatch(mention()) == "handled"
    assert (replies, channel.thread("c").state()) == ([1], [None, 1])


def test_a_connection_to_a_server_that_became_a_replica_is_not_kept(primary, replica):
    with store_on(backends.redis_cache(primary.url)):
        store = stores.RedisStore(cache_alias="own")
        store.list_append("k", 1)
        before = {each["id"] for each in client(primary).client_list() if each["cmd"] == "eval"}
        client(primary).replicaof("127.0.0.1", replica.port)
        with pytest.raises(StoreUnavailable, match="read only"):
            store.list_append("k", 2)
        assert before
        wait_until(lambda: not before & {each["id"] for each in client(primary).client_list()})

import gc
import os
from contextlib import ExitStack
from types import SimpleNamespace
from uuid import uuid4
from zlib import crc32

import pytest
from django.db import connections

from chat_state import Channel, StoreConfig
from chat_state.contrib.slack.outlet import SlackOutlet
from chat_state.contrib.telegram.outlet import TelegramOutlet
from chat_state.runtime import registry
from chat_state.runtime.delivery import background
from chat_state.runtime.delivery.wakes import wakes
from chat_state.runtime.upkeep import watcher
from chat_state.stores import MemoryStore
from chat_state.testing.helpers import wait_until
from tests.support import backends, dumps
from tests.support.eleven import FileStore
from tests.support.gate import Gate
from tests.support.models import MockModel
from tests.support.platform_api import MockAPI
from tests.support.processes import Children, Tape
from tests.support.proxy import Proxy
from tests.support.servers import Redis
from tests.support.sites import need

cleanup = ExitStack()


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", help="K/N runs the Kth of N parts of the tests")
    parser.addoption("--every-store", action="store_true", help="leave no store to --volume")
    parser.addoption("--volume", action="store_true", help="run the tests of volume, and no others")
    parser.addoption("--system", action="store_true", help="also run the tests of whole systems")


# These start web servers, workers, browsers or older releases, or break the servers.
SYSTEM = ("acceptance", "browser", "chaos", "delivery", "docs", "faults", "upgrade")


def is_volume(item):
    """``quick_for`` lists the cases that `make test` runs, each by some of its parameters."""
    given = getattr(item, "callspec", SimpleNamespace(params={})).params
    if item.get_closest_marker("volume"):
        return True
    if quick := item.get_closest_marker("quick_for"):
        return not any(all(each in given.values() for each in case) for case in quick.args)
    is_about_stores = item.path.parent.name in ("stores", "faults", "upgrade")
    if "backend" not in given or is_about_stores or item.config.getoption("every_store"):
        return False
    return given["backend"] != quick_store(item, given["backend"])


def quick_store(item, own):
    """Above the storage layer all stores run the same code, so the cases are shared among them."""
    marker = item.get_closest_marker("backends")
    stores = [
        each for each in (marker.args if marker else backends.ALL) if each not in backends.skipped
    ]
    ids = item.callspec.id.split("-")
    ids.remove(own)
    case = "-".join([item.path.name, item.originalname, *ids])
    return stores[crc32(case.encode()) % len(stores)] if stores else own


def is_chosen(item):
    if item.config.getoption("volume"):
        return is_volume(item)
    is_named = item.config.args_source == pytest.Config.ArgsSource.ARGS
    is_system = item.path.parent.name in SYSTEM or item.get_closest_marker("system")
    has_room = is_named or item.config.getoption("system") or not is_system
    return has_room and not is_volume(item)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("shard").split("/"))
    chosen = [*filter(is_chosen, items)]
    items[:] = chosen[first - 1 :: step]
    gc.freeze()  # Or each collection would walk all that the frameworks have imported.
    gc.enable()


def pytest_configure(config):
    gc.disable()  # Until the tests are collected. Imports leave little garbage.
    config.addinivalue_line("markers", "backends(*names): the stores to run on, instead of all")
    config.addinivalue_line("markers", "system: a slow test, which runs only with --system")
    config.addinivalue_line("markers", "volume: a run at full size, for `make chaos`")
    config.addinivalue_line("markers", "quick_for(*cases): all other cases are of volume")
    config.add_cleanup(cleanup.close)
    backends.configure(cleanup)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backends")
        metafunc.parametrize("backend", marker.args if marker else backends.ALL, indirect=True)


def refuse_skip(report):
    """With TEST_REQUIRE_ALL, a test may be skipped only because Python is too old for it."""
    if report.skipped and os.environ.get("TEST_REQUIRE_ALL") and "3.12" not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_skip((yield))


def pytest_terminal_summary(terminalreporter):
    ran = [name for name in backends.ALL if name not in backends.skipped]
    terminalreporter.write_line(f"Stores available: {', '.join(ran)}")
    for name, reason in backends.skipped.items():
        terminalreporter.write_line(f"Skipped {name}: {reason}", yellow=True)


@pytest.fixture(scope="session")
def django_db_setup(django_test_environment, django_db_blocker):
    """Most tests need real commits, and keep apart by key prefix, so the databases stay open."""
    with django_db_blocker.unblock(), ExitStack() as stack:
        backends.create_databases(stack)
        yield


@pytest.fixture
def backend(request):
    if reason := backends.skipped.get(request.param):
        pytest.skip(f"{request.param} {reason}")
    return request.param


@pytest.fixture
def make_store(backend, tmp_path):
    """Stores on one backend, by key prefix."""

    def make(key_prefix):
        if backend == "memory":
            return MemoryStore(key_prefix=key_prefix)
        if backend == "eleven":
            return FileStore(tmp_path / "store.sqlite3", key_prefix=key_prefix)
        return backends.make_store(backend, key_prefix)

    return make


@pytest.fixture
def store(make_store):
    return make_store(uuid4().hex)


CHANNEL_OPTIONS = ("identify_user", "identify_tenant", "agent", "delivery")


@pytest.fixture
def make_channel(store):
    """Takes Channel's and StoreConfig's options. A name may be used again, as in a deploy."""

    def make(name="bot", **options):
        own = {k: options.pop(k) for k in CHANNEL_OPTIONS if k in options}
        registry.channels.pop(name, None)
        return Channel(name, store=StoreConfig(**{"adapter": store, **options}), **own)

    return make


@pytest.fixture(autouse=True)
def isolation(django_db_setup):
    yield
    wait_until(lambda: not wakes.load)
    registry.channels.clear()
    watcher.watcher._reset()  # Or it would go on, and run the next test's turns behind its back.
    connections.close_all()


@pytest.fixture
def children(tmp_path):
    with Children(tmp_path) as started:
        yield started
    print(started.logs()[-12_000:])


@pytest.fixture
def proxy(backend, store):
    """Its ``store`` is the test's own store, reached through it."""
    with Proxy(backend, store.key_prefix) as started:
        yield started


@pytest.fixture
def tape(tmp_path):
    return Tape(tmp_path / "tape")


@pytest.fixture
def ran():
    return []


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def api():
    with MockAPI() as mock:
        yield mock


@pytest.fixture
def broker():
    """A Redis of its own, and this process's Celery app pointed at it."""
    celery = pytest.importorskip("celery")
    with need(Redis)("--appendonly", "no") as server, celery.Celery(broker=server.url) as app:
        app.set_default()
        yield server


@pytest.fixture
def make_bot(make_channel, monkeypatch):
    """Background delivery as a test case has it: no thread, and ``advance`` moves time."""
    for module in (background, watcher):
        monkeypatch.setattr(module, "in_isolated_test", lambda: True)
    defaults = {"delivery": "background", "concurrency": "serial"}
    return lambda **options: make_channel(**defaults | options)


@pytest.fixture
def model(monkeypatch):
    with MockModel() as mock:
        for name, value in mock.environment.items():
            monkeypatch.setenv(name, value)
        yield mock


@pytest.fixture
def quick_pace(monkeypatch):
    """The platforms' rate limits, scaled down to 0.02 s for a Slack channel or a Telegram group."""
    monkeypatch.setattr(SlackOutlet, "pause", 0.02)
    monkeypatch.setattr(TelegramOutlet, "pause", 0.02 / 3)


@pytest.fixture
def new_key():
    fernet = pytest.importorskip("cryptography.fernet")
    return lambda: fernet.Fernet.generate_key().decode()


@pytest.fixture
def use_keys(settings):
    return lambda *keys: setattr(settings, "CHAT_STATE_ENCRYPTION_KEYS", list(keys))


@pytest.fixture
def raw(backend, store):
    """Gives all that the test's store holds, as one text."""
    return lambda: dumps.everything(backend, store)

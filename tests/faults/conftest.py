import pytest

from tests.support.servers import Redis
from tests.support.sites import need


@pytest.fixture
def broker():
    """A Redis of its own, and this process's Celery app pointed at it."""
    celery = pytest.importorskip("celery")
    with need(Redis)("--appendonly", "no") as server, celery.Celery(broker=server.url) as app:
        app.set_default()
        yield server

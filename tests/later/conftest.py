import pytest

from chat_state.runtime.delivery import background
from chat_state.runtime.turns import watcher


@pytest.fixture
def ran():
    return []


@pytest.fixture
def make_bot(make_channel, monkeypatch):
    """Background delivery as a test case has it: no thread, and ``advance`` moves time."""
    for module in (background, watcher):
        monkeypatch.setattr(module, "in_isolated_test", lambda: True)
    defaults = {"delivery": "background", "concurrency": "serial"}
    return lambda **options: make_channel(**defaults | options)

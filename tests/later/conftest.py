import pytest


@pytest.fixture
def ran():
    return []

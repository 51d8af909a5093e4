import pytest

agents = pytest.importorskip("agents")
pytest.importorskip("pydantic_ai")
pytest.importorskip("langchain_openai")
from tests.agents.shop import FRAMEWORKS, Shop  # noqa: E402

agents.set_tracing_disabled(True)


@pytest.fixture(params=FRAMEWORKS)
def shop(request, make_bot, model):
    return Shop(FRAMEWORKS[request.param], make_bot)

import inspect
from importlib import import_module

import pytest

from chat_state import exceptions
from chat_state.runtime.transcripts import ThreadTranscript, Transcripts

MODULES = ["", ".stores", ".testing", ".contrib.slack", ".contrib.telegram", ".contrib.web"]
MODULES += [".contrib.pydantic_ai", ".contrib.openai_agents", ".contrib.langgraph"]


def exported(name):
    module = import_module(f"chat_state{name}")
    return [getattr(module, each) for each in module.__all__]


def lacks_docstring(each):
    doc = inspect.getdoc(each) or ""
    # A dataclass or a named tuple makes one up from its signature.
    return not doc or doc.startswith(f"{getattr(each, '__name__', '')}(")


def undocumented(objects):
    for each in objects:
        members = inspect.getmembers(each) if inspect.isclass(each) else []
        methods = [
            member
            for name, member in members
            if not name.startswith(("_", "test_"))
            and (inspect.isfunction(member) or isinstance(member, property))
        ]
        yield from filter(lacks_docstring, (each, *methods))


@pytest.mark.parametrize("name", MODULES)
def test_all_that_users_import_has_a_docstring(name):
    assert list(undocumented(filter(callable, exported(name)))) == []


def test_so_has_all_that_they_are_handed():
    errors = [each for each in vars(exceptions).values() if inspect.isclass(each)]
    assert list(undocumented([ThreadTranscript, Transcripts, *errors])) == []

import inspect
import pkgutil
from importlib import import_module

import chat_state


def public_objects():
    for found in pkgutil.walk_packages(chat_state.__path__, "chat_state.", onerror=str):
        try:
            module = import_module(found.name)
        except ImportError:  # An extra that this Python lacks.
            continue
        for name, each in vars(module).items():
            if name[0] != "_" and getattr(each, "__module__", None) == found.name:
                yield f"{found.name}.{name}", each


def lacks_docstring(each):
    doc = getattr(each, "__doc__", None) or ""
    # A dataclass or a named tuple makes one up from its signature.
    return not doc or doc.startswith(f"{getattr(each, '__name__', '')}(")


def undocumented():
    for path, each in public_objects():
        if ".migrations." in path or not inspect.isclass(each):
            continue
        if lacks_docstring(each):
            yield path
        for name, member in vars(each).items():
            method = getattr(member, "__func__", member)
            overrides = any(hasattr(base, name) for base in each.__mro__[1:])
            # An admin column has its description instead, and a test has its name.
            described = hasattr(method, "short_description") or name.startswith("test_")
            own = (
                name[0] != "_"
                and name not in inspect.get_annotations(each)
                and not overrides
                and not described
            )
            if (
                own
                and isinstance(method, property | type(undocumented))
                and lacks_docstring(method)
            ):
                yield f"{path}.{name}"


def test_every_public_class_and_method_has_a_docstring():
    assert list(undocumented()) == []

"""One class for each value of a channel's ``delivery``."""

from chat_state.exceptions import InvalidValue
from chat_state.runtime.delivery.background import BackgroundDelivery
from chat_state.runtime.delivery.base import Delivery
from chat_state.runtime.delivery.celery import CeleryDelivery
from chat_state.runtime.delivery.inline import InlineDelivery
from chat_state.runtime.delivery.tasks import TasksDelivery
from chat_state.runtime.policy.rules import Rules

_KINDS = (InlineDelivery, BackgroundDelivery, CeleryDelivery, TasksDelivery)


def delivery_named(name: str, rules: Rules) -> Delivery:
    for kind in _KINDS:
        if kind.name == name:
            return kind(rules)
    names = ", ".join(repr(kind.name) for kind in _KINDS)
    raise InvalidValue(f"delivery must be one of {names}, not {name!r}.")

from uuid import uuid4

from django.apps import apps

from tests.support.events import click, mention


class Flaky(Exception):
    pass


def fail_first(thread, attempts=1):
    if thread.attempt <= attempts:
        raise Flaky


def rerun(channel):
    assert channel.dispatch(mention("q1")) == "handled"


def data_behind(channel, token, conversation="c", actor="U1"):
    """What a click gets. The channel's action handler must be ``keep_data``."""
    assert channel.dispatch(click(token, conversation=conversation, actor=actor)) == "handled"
    return channel.store.consume(token)


def keep_data(channel):
    return lambda thread, action: channel.store.set(action.click.token, action.data)


class Rows:
    """A model of the user's own, in which nothing but our guarantee prevents a second row."""

    def __init__(self, store):
        self._all = apps.get_model("auth.Group").objects.using(store.using)
        self._prefix = f"{store.key_prefix}:"

    def add(self, name="row"):
        return self._all.create(name=f"{self._prefix}{name}:{uuid4().hex}").pk

    def names(self, start=""):
        rows = self._all.filter(name__startswith=self._prefix + start).order_by("pk")
        return [row.name.removeprefix(self._prefix + start).rpartition(":")[0] for row in rows]

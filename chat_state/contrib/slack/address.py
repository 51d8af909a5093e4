"""A conversation's key, which is also all that a reply needs to find it."""

from typing import NamedTuple

from chat_state.exceptions import InvalidValue


class Address(NamedTuple):
    """One thread, or the direct messages outside threads, for one app in one workspace."""

    app: str
    workspace: str
    channel: str
    thread_ts: str | None = None

    @property
    def key(self) -> str:
        return ":".join(["slack", *(part for part in self if part is not None)])

    @classmethod
    def of(cls, key: str) -> "Address":
        platform, *parts = key.split(":")
        if platform != "slack" or len(parts) not in (3, 4):
            raise InvalidValue("This conversation's key was not made by chat_state.contrib.slack.")
        return cls(*parts)

"""What a platform does for a reply, and how an approval's outcome is shown there."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from django.utils.translation import gettext as _

from chat_state import Action, Channel, Thread
from chat_state.contrib._turn import Replies
from chat_state.exceptions import PlatformUnavailable, ReplyRefused, RetryLater
from chat_state.log import logger
from chat_state.process.callers import Caller, run_blocking

MAX_LABEL = 75
PLATFORM_ERRORS = (PlatformUnavailable, ReplyRefused, RetryLater)


class Part(NamedTuple):
    text: str
    buttons: Any = None
    """In the platform's form."""
    outcome: str = ""


class Outlet(ABC):
    """One conversation on one platform. Its calls raise only ``PLATFORM_ERRORS``."""

    limit: int
    """The ``width`` of the longest message, with room left for an outcome."""
    pause: float
    """The seconds between two calls that the platform's rate limits allow."""

    @abstractmethod
    def width(self, text: str) -> int:
        """The text's length, as the platform counts it."""

    @abstractmethod
    def post(self, part: Part, mark: str) -> Any:
        """Send a message, and return its id."""

    @abstractmethod
    def edit(self, id_: Any, part: Part) -> None:
        """Replace all of a message."""

    @abstractmethod
    def delete(self, id_: Any) -> None:
        """Remove a message."""

    def find(self, mark: str) -> Any:
        """The id of the message that was posted with this mark, if the platform can tell."""
        return None


async def show_outcome(replies: Replies, outlet: Outlet, caller: Caller) -> None:
    """If this turn decides or replaces an approval that ``reply`` posted, take its buttons away."""

    def show(posted: Any, outcome: str) -> None:
        try:
            outlet.edit(posted["id"], Part(posted["text"], outcome=outcome))
        except ReplyRefused as error:  # Someone may have deleted it.
            logger.info("An approval keeps its buttons. %s", error)

    def show_decision(action: Action) -> None:
        for posted in replies.posted():
            label = posted["labels"].get(action.choice, action.choice)
            show(
                posted, _("Timed out") if action.timed_out else _("Decided: %s") % label[:MAX_LABEL]
            )

    if replies.decision:
        await replies.step(caller, "chat_state: outcome", partial(show_decision, replies.decision))
    for posted in replies.replaced():
        step = f"chat_state: replaced {posted['id']}"
        await replies.step(caller, step, partial(show, posted, _("Replaced by a newer request")))


def show_outcomes(channel: Channel[Any], platform: str, outlet: Callable[[str], Outlet]) -> None:
    """Do that before each handler, which then need not reply. No failure stops the handler."""

    def hook(thread: Thread) -> None:
        try:
            run_blocking(partial(show_outcome, Replies.of(thread), outlet(thread.conversation)))
        except PLATFORM_ERRORS as error:
            logger.warning("An approval keeps its buttons until the turn replies. %s", error)

    channel.setup.handlers.on_decision[platform] = hook

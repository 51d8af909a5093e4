"""What the replies of one thread share."""

from collections.abc import Callable
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from chat_state.process.user_code import call_user
from chat_state.process.waiting import Mutex, sleep_unless_cancelled
from chat_state.runtime.effects import Effects
from chat_state.runtime.outlet import CallKind, MakeOutlet, Outlet, calling_platform
from chat_state.runtime.replies.pace import Pace


class ReplyContext:
    """The steps and outlets of one thread's replies. Outside a turn, a step is a plain call."""

    def __init__(self, effects: Effects) -> None:
        self.effects, self.setup = effects, effects.context.setup
        self.conversation = effects.context.conversation.key
        self.pace = Pace.of(self.setup.store)
        self.decided_posts: list[Any] | None = None
        """The messages with the buttons of the approval that this turn decides, once read."""
        self.chunk_count = 0
        """How many chunks this attempt has stored."""
        self.chunk_mutex = Mutex()
        self._results: dict[str, Any] = {}

    def outlet(self, given: MakeOutlet | None = None) -> Outlet:
        if (outlet := self.setup.outlet(self.conversation, given)) is None:
            raise ImproperlyConfigured(
                f"Channel {self.setup.name!r} has no outlet for this conversation's key. In its "
                "bots.py, call slack.connect, telegram.webhook_view with client=, web.urls or "
                "channel.add_outlet. In a test, use chat_state.testing.capture_replies."
            )
        return outlet

    def has_run(self, name: str) -> bool:
        return name in self._results or self.effects.steps.has_run(name)

    def step(self, name: str, fn: Callable[[], Any] = lambda: None) -> Any:
        """Like ``thread.once``, but a name may be used again, and then gives the same result."""
        if name not in self._results:
            run, is_in_turn = self.effects.steps.run, self.effects.log.lease is not None
            self._results[name] = run(name, fn, is_own=False) if is_in_turn else call_user(fn)
        return self._results[name]

    def wait_needed(self, outlet: Outlet, call: CallKind, *, is_draft: bool = False) -> float:
        """Take the outlet's rate limit for a call: return 0, or the seconds until another try."""
        if not any((limits := outlet.rate_limits(call)).values()):
            return 0
        return self.effects.log.read(lambda: self.pace.take(limits, is_draft=is_draft))

    def paced_step(self, name: str, outlet: Outlet, call: CallKind, fn: Callable[[], Any]) -> Any:
        if self.has_run(name):
            return self.step(name)
        with self.pace.waiting(limits := outlet.rate_limits(call)):
            while wait := self.wait_needed(outlet, call):
                sleep_unless_cancelled(wait)
        try:
            with calling_platform(outlet):
                return self.step(name, fn)
        finally:
            self.pace.count_from_now(limits)

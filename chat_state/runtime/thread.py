"""What a handler can do with its conversation."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar, cast, overload

from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import StateConflict
from chat_state.process.callers import Caller, run_blocking, run_on_loop
from chat_state.process.offload import offload
from chat_state.runtime import tokens
from chat_state.runtime.actions import Allowed, Terms, check_allowed, check_choices
from chat_state.runtime.config import StateT
from chat_state.runtime.setup import Setup
from chat_state.runtime.steps import Steps
from chat_state.runtime.transcripts import ThreadTranscript, Transcripts
from chat_state.stores.arguments import check_key
from chat_state.stores.ids import digest, state_tag
from chat_state.stores.records import Conversation, StoredAction

T = TypeVar("T")


class Speaker(NamedTuple):
    """Whose turn it is."""

    user_id: str | None
    actor: str | None
    platform: str | None


class Thread(Generic[StateT]):
    """One turn's handle on a conversation. Once the lease is lost, writes raise ``LeaseLost``."""

    def __init__(
        self,
        setup: Setup,
        conversation: Conversation,
        speaker: Speaker,
        steps: Steps,
        turn_id: str | None = None,
        attempt: int = 0,
    ) -> None:
        self.conversation = conversation.key
        self.user_id = speaker.user_id
        self.turn_id = turn_id
        """The same on every attempt, so an idempotency key. None outside a turn."""
        self.attempt = attempt
        """1 on the first run."""
        self._setup, self._conversation = setup, conversation
        self._speaker, self._steps = speaker, steps
        self._rules, self._storage = setup.rules, setup.store.storage
        self._seen: str | None = None

    @cached_property
    def agent(self) -> Any:
        """This turn's own agent, made on first use."""
        if self._setup.make_agent is None:
            raise ImproperlyConfigured(f"Channel {self._setup.name!r} was given no agent.")
        return self._setup.make_agent(self.conversation)

    @cached_property
    def transcript(self) -> ThreadTranscript:
        """The history of this turn's user."""
        user_id = self.user_id if self._rules.keeps_transcripts else None
        platform = self._speaker.platform or "web"
        return ThreadTranscript(
            Transcripts(self._setup), self._steps, user_id, self.conversation, platform
        )

    # Subscription

    def subscribe(self) -> None:
        """From now on, messages that are no mention reach ``on_message`` too."""
        self._set_subscribed(True)

    def unsubscribe(self) -> None:
        """From now on, only mentions are answered."""
        self._set_subscribed(False)

    def is_subscribed(self) -> bool:
        """Whether this channel is subscribed to the conversation."""
        return self._storage.threads.is_subscribed(self._conversation)

    def _set_subscribed(self, on: bool) -> None:
        self._steps.write(
            lambda fence: self._storage.threads.set_subscribed(fence, self._conversation, on)
        )

    # State

    def state(self) -> StateT | None:
        """The conversation's state, as the channel's type, or None."""
        text = self._storage.threads.state(self._conversation)
        self._seen = state_tag(text)
        return cast("StateT | None", self._rules.state.load(text))

    def set_state(self, value: StateT | None) -> None:
        """Replace the whole state. None clears it."""
        if not self._save(self._rules.state.dump(value), self._seen):
            raise StateConflict(
                "The state has changed since it was read here, so this write would undo another. "
                'Use thread.update_state(fn), or concurrency="serial".'
            )

    def update_state(self, fn: Callable[[StateT | None], StateT | None]) -> StateT | None:
        """Read, change and write atomically. After a race ``fn`` runs again, so keep it pure."""
        return run_blocking(lambda caller: self._update_state(caller, fn))

    async def _update_state(self, caller: Caller, fn: Callable[..., Any]) -> StateT | None:
        kind = self._rules.state
        while True:
            before = await caller.store(self._storage.threads.state, self._conversation)
            after = kind.dump(await caller.user(fn, kind.load(before)))
            if await caller.store(self._save, after, state_tag(before)):
                return cast("StateT | None", kind.load(after))

    def _save(self, text: str | None, seen: str | None) -> bool:
        save = self._storage.threads.save_state
        saved = self._steps.write(lambda fence: save(fence, self._conversation, text, seen))
        if saved and seen is not None:
            self._seen = state_tag(text)
        return saved

    # Steps and actions

    def once(self, name: str, fn: Callable[[], T]) -> T:
        """Run ``fn`` and keep its JSON result, which a rerun of the turn gets instead."""
        return cast(T, run_blocking(lambda caller: self._steps.once(caller, name, fn)))

    def callback(self, name: str, data: Any, *, allowed: Allowed = None) -> str:
        """A token that runs ``on_action(name)`` on every click."""
        return self._mint(name, data, [None], allowed)[0]

    def approval(
        self, name: str, data: Any, *, choices: Iterable[str], allowed: Allowed = None
    ) -> dict[str, str]:
        """A token for each choice. The first click on any of them decides."""
        names = check_choices(choices)
        return dict(zip(names, self._mint(name, data, names, allowed), strict=True))

    def _mint(
        self, name: str, data: Any, choices: Sequence[str | None], allowed: Allowed
    ) -> list[str]:
        name, minted = check_key(name, "An action's name"), tokens.mint(len(choices))
        by_token = dict(zip(map(digest, minted), choices, strict=True))
        actors = check_allowed(allowed, self._speaker.actor)
        action = StoredAction(
            self._conversation,
            tokens.action_id(self._setup.store.key_prefix, minted[0]),
            name,
            Terms(data, by_token, actors, self._speaker.platform).pack(),
            self._setup.scope.user_ref(self.user_id),
        )
        return self._steps.in_order(
            repr((name, choices)),
            minted,
            lambda fence: self._storage.actions.add(fence, action, self._rules.action_retention),
        )

    # Async twins

    async def asubscribe(self) -> None:
        """The async twin of ``subscribe``."""
        await offload(self.subscribe)

    async def aunsubscribe(self) -> None:
        """The async twin of ``unsubscribe``."""
        await offload(self.unsubscribe)

    async def ais_subscribed(self) -> bool:
        """The async twin of ``is_subscribed``."""
        return await offload(self.is_subscribed)

    async def astate(self) -> StateT | None:
        """The async twin of ``state``."""
        return await offload(self.state)

    async def aset_state(self, value: StateT | None) -> None:
        """The async twin of ``set_state``."""
        await offload(self.set_state, value)

    async def aupdate_state(
        self, fn: Callable[[StateT | None], StateT | Awaitable[StateT | None] | None]
    ) -> StateT | None:
        """The async twin of ``update_state``."""
        return await run_on_loop(lambda caller: self._update_state(caller, fn))

    @overload
    async def aonce(self, name: str, fn: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def aonce(self, name: str, fn: Callable[[], T]) -> T: ...
    async def aonce(self, name: str, fn: Callable[[], Any]) -> Any:
        """The async twin of ``once``."""
        return await run_on_loop(lambda caller: self._steps.once(caller, name, fn))

    async def acallback(self, name: str, data: Any, *, allowed: Allowed = None) -> str:
        """The async twin of ``callback``."""
        return await offload(self.callback, name, data, allowed=allowed)

    async def aapproval(
        self, name: str, data: Any, *, choices: Iterable[str], allowed: Allowed = None
    ) -> dict[str, str]:
        """The async twin of ``approval``."""
        return await offload(self.approval, name, data, choices=choices, allowed=allowed)

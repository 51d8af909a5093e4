"""What a handler can do with its conversation."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from copy import deepcopy
from datetime import datetime
from functools import cached_property, partial
from typing import Any, Generic, TypeVar, cast, overload

from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import InvalidValue
from chat_state.process.user_code import call_user
from chat_state.process.waiting import run_on_loop
from chat_state.runtime.config import StateT
from chat_state.runtime.effects import Effects, OnFirstUse
from chat_state.runtime.effects.chats import MAX_REASON, check_title
from chat_state.runtime.effects.spending import Tokens, check_counts
from chat_state.runtime.effects.state import Write
from chat_state.runtime.effects.stream_steps import StreamStep
from chat_state.runtime.effects.timeouts import Timeout
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.events.message import File
from chat_state.runtime.events.terms import Allowed, check_choices
from chat_state.runtime.parts import ReplyPart
from chat_state.runtime.policy.budget import Dollars
from chat_state.runtime.replies import Replies, ReplyRequest, files
from chat_state.runtime.replies.content import Content, Names
from chat_state.runtime.transcripts import ThreadTranscript
from chat_state.stores.arguments import Duration, check_key, optional_seconds

T = TypeVar("T")


class Thread(Generic[StateT]):
    """One turn's handle on a conversation. Once the lease is lost, writes raise ``LeaseLost``.

    If the turn runs again, it reads what it read before, and repeats none of its writes.
    """

    def __init__(self, effects: Effects) -> None:
        self._setup, conversation, speaker, log = effects.context
        self._lease = log.lease
        self.conversation = conversation.key
        self.user_id = speaker.user_id
        self.turn_id = log.lease.turn.public_id if log.lease else None
        """The turn's id on every attempt. With a step's name, it makes an idempotency key."""
        self.tenant = log.tenant or None
        """What ``identify_tenant`` gave for its event, or for the turn that set its timer."""
        self.attempt = log.attempt
        """The number of this attempt, which is 1 on the first run."""
        self.transcript = ThreadTranscript(effects.context, effects.entries)
        self.effects = effects
        """Internal, like ``replies``: for the engine and ``contrib``. Any release may change it."""

    replies = OnFirstUse(lambda self: Replies(self.effects))

    @cached_property
    def agent(self) -> Any:
        """This turn's own agent, made on first use."""
        if self._setup.make_agent is None:
            raise ImproperlyConfigured(f"Channel {self._setup.name!r} was given no agent.")
        return self._setup.make_agent(self.conversation)

    @cached_property
    def context(self) -> Any:
        """The ``context`` of the turn's message or notice, or of the turn that led to this one."""
        return deepcopy(self.effects.context.speaker.context)

    @property
    def cancelled(self) -> bool:
        """Whether the turn has been stopped, or has lost its lease. Long sync work should ask."""
        return self._lease is not None and self._lease.stopped.done()

    # Replies

    def reply(
        self,
        content: Content,
        *,
        buttons: Names = None,
        labels: Names = None,
        markdown: bool = False,
        author: str | None = None,
    ) -> str:
        """Post a text, or stream chunks and parts, to the conversation. Returns all of the text.

        It goes into the transcript, and no rerun repeats it. ``buttons`` is ``{choice: token}``.
        With an ``author``, it is shown as that person's, and not as the assistant's.
        """
        return self.replies.send(ReplyRequest(content, buttons, labels, markdown, author=author))

    def show(self, part: ReplyPart) -> None:
        """Add a ``Card``, a ``Source`` or another part to the reply that is being written.

        If none is, the part goes with the turn's next reply, or alone when the turn ends.
        """
        self.effects.showing.add(part)
        if self._lease is None and self.effects.showing.pending:
            self.reply("")

    def download(self, file: File, *, limit: int = files.MAX_DOWNLOAD) -> bytes:
        """The bytes of one of ``message.files``. Past the ``limit`` it raises ``InvalidValue``."""
        return files.download(self.replies.context.outlet(), file, limit)

    def set_title(self, text: str) -> None:
        """Set the title in ``channel.chats``. With "", the first message is the title again."""
        self._setup.check_keeps_transcripts()
        self.effects.titles.perform(check_title(text))

    def ask_for_staff(self, reason: str = "") -> None:
        """Put the conversation into the inbox. Handlers go on answering until it is taken over."""
        self._setup.check_keeps_transcripts()
        self.effects.staff.perform(check_text(reason).strip()[:MAX_REASON])

    # Subscription

    def subscribe(self) -> None:
        """Subscribe to the conversation, so that ``on_message`` also gets non-mentions."""
        self.effects.subscription.set(True)

    def unsubscribe(self) -> None:
        """End the subscription, so that only mentions are answered."""
        self.effects.subscription.set(False)

    def is_subscribed(self) -> bool:
        """Whether this channel is subscribed to the conversation."""
        return self.effects.subscription.read() is not None

    # State

    def state(self) -> StateT | None:
        """The conversation's state, as the channel's type, or None."""
        return self._typed(self.effects.state.read())

    def _typed(self, text: str | None) -> StateT | None:
        return cast("StateT | None", self._setup.rules.state.load(text))

    def set_state(self, value: StateT | None) -> None:
        """Replace the whole state. None clears it."""
        self.effects.state.set(self._setup.rules.state.dump(value))

    def update_state(self, fn: Callable[[StateT | None], StateT | None]) -> StateT | None:
        """Read, change and write atomically. After a race ``fn`` runs again, so keep it pure.

        Stored keys that the channel's type does not know are kept.
        """
        return self._update_state(fn)

    def _update_state(self, fn: Callable[..., Any]) -> StateT | None:
        kind, state = self._setup.rules.state, self.effects.state
        call, earlier = state.begin(Write("update"))
        if earlier:
            return self._typed(state.result_of(earlier))
        while True:
            before = state.present()
            after = kind.dump(call_user(fn, kind.load(before)), over=before)
            if state.finish(Write("update", after, before), call):
                return self._typed(after)

    # Steps and actions

    @overload
    def once(
        self, name: str, fn: Callable[[], object], *, returns: None, atomic: bool = False
    ) -> None: ...
    @overload
    def once(
        self, name: str, fn: Callable[[], object], *, returns: type[T], atomic: bool = False
    ) -> T: ...
    @overload
    def once(
        self, name: str, fn: Callable[[], T], *, returns: object = ..., atomic: bool = False
    ) -> T: ...
    def once(
        self, name: str, fn: Callable[[], Any], *, returns: Any = ..., atomic: bool = False
    ) -> Any:
        """Run ``fn`` and keep its result, which a rerun of the turn gets instead.

        The result is JSON, unless ``returns`` is its type, or None to keep none. With ``atomic``,
        ``fn`` shares a transaction with the step's record, so its rows are written exactly once.
        """
        return self.effects.steps.run(name, fn, returns, atomic=atomic)

    def once_stream(self, name: str, fn: Callable[[], Any]) -> Iterator[Any]:
        """As ``once``, for a function that gives an iterator of JSON items, such as a model's.

        It passes each on as it comes, and keeps them once it has been read to its end. ``fn`` is
        not called if a budget is spent, and its errors are judged as those of an agent's model.
        """
        return StreamStep(self.effects, name, fn).read()

    def callback(self, name: str, data: Any, *, allowed: Allowed = None) -> str:
        """Return a token that runs ``on_action(name)`` on every click."""
        return self.effects.actions.add(name, data, [None], allowed)[0]

    def approval(
        self,
        name: str,
        data: Any,
        *,
        choices: Iterable[str],
        allowed: Allowed = None,
        timeout: Duration | None = None,
        anywhere: bool = False,
    ) -> dict[str, str]:
        """Return a token for each choice. The first click decides, or else the ``timeout``.

        With ``anywhere``, the ``allowed`` actors may click from other conversations too. With
        ``allowed="staff"`` nobody can click, and ``channel.decide`` or the inbox decides.
        """
        names = check_choices(choices)
        if anywhere and allowed in (None, "anyone", "staff"):
            raise InvalidValue("anywhere=True needs allowed to be a list of actors.")
        limit = optional_seconds(timeout, "timeout")
        minted = self.effects.actions.add(name, data, names, allowed, anywhere=bool(anywhere))
        if limit:
            self.effects.timeouts.perform(Timeout(self.effects.actions.id_of(minted[0]), limit))
        return dict(zip(names, minted, strict=True))

    def revoke(self, token: str) -> bool:
        """End the callback or approval behind a token. False if it was decided or gone already."""
        return bool(self.effects.revocations.perform(check_key(token, "token")))

    # Usage

    def check_budget(self, model: str | None = None) -> None:
        """Raise ``OverBudget`` if a budget is spent, or needs a price that ``model`` lacks."""
        self.effects.spending.check(*() if model is None else [check_key(model, "model")])

    def record_usage(
        self,
        model: str,
        *,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cached_tokens: int = 0,
        cache_write_tokens: int = 0,
        cost: Dollars | None = None,
        estimated: bool = False,
    ) -> None:
        """Count one request of your own to a "provider:model", even if the turn was stopped.

        ``input_tokens`` includes the cached ones. ``cost`` is in dollars, and is by default looked
        up. After a step that a rerun only replays, the same numbers are not counted again.
        """
        tokens = Tokens(input_tokens, output_tokens, cached_tokens, cache_write_tokens)
        self._record_usage(model, tokens, cost, estimated)

    def _record_usage(
        self, model: str, tokens: Tokens, cost: Dollars | None, estimated: bool
    ) -> None:
        effects = self.effects
        step = None if effects.log.within else effects.steps.last_execution
        effects.spending.record(
            model, check_counts(tokens), cost=cost, is_estimate=bool(estimated), after_step=step
        )
        if cost is None:
            effects.spending.check_has_price(model)

    # Timers

    def schedule(
        self,
        name: str,
        data: Any = None,
        *,
        after: Duration | None = None,
        at: datetime | None = None,
        key: str | int | None = None,
    ) -> None:
        """Run ``on_timer(name)`` later, as a turn. It replaces a timer of the same name and key."""
        self.effects.timers.schedule(name, data, after, at, key)

    def unschedule(self, name: str, key: str | int | None = None) -> None:
        """Remove the timer, if it is pending."""
        self.effects.timers.unschedule(name, key)

    # Async twins

    async def areply(
        self,
        content: Content,
        *,
        buttons: Names = None,
        labels: Names = None,
        markdown: bool = False,
        author: str | None = None,
    ) -> str:
        """The async twin of ``reply``."""
        return await self.replies.asend(
            ReplyRequest(content, buttons, labels, markdown, author=author)
        )

    async def ashow(self, part: ReplyPart) -> None:
        """The async twin of ``show``."""
        await run_on_loop(self.show, part)

    async def adownload(self, file: File, *, limit: int = files.MAX_DOWNLOAD) -> bytes:
        """The async twin of ``download``."""
        download = partial(self.download, file, limit=limit)
        return cast(bytes, await run_on_loop(call_user, download))

    async def aset_title(self, text: str) -> None:
        """The async twin of ``set_title``."""
        await run_on_loop(self.set_title, text)

    async def aask_for_staff(self, reason: str = "") -> None:
        """The async twin of ``ask_for_staff``."""
        await run_on_loop(self.ask_for_staff, reason)

    async def asubscribe(self) -> None:
        """The async twin of ``subscribe``."""
        await run_on_loop(self.subscribe)

    async def aunsubscribe(self) -> None:
        """The async twin of ``unsubscribe``."""
        await run_on_loop(self.unsubscribe)

    async def ais_subscribed(self) -> bool:
        """The async twin of ``is_subscribed``."""
        return await run_on_loop(self.is_subscribed)

    async def astate(self) -> StateT | None:
        """The async twin of ``state``."""
        return await run_on_loop(self.state)

    async def aset_state(self, value: StateT | None) -> None:
        """The async twin of ``set_state``."""
        await run_on_loop(self.set_state, value)

    async def aupdate_state(
        self, fn: Callable[[StateT | None], StateT | Awaitable[StateT | None] | None]
    ) -> StateT | None:
        """The async twin of ``update_state``."""
        return await run_on_loop(self._update_state, fn)

    @overload
    async def aonce(
        self, name: str, fn: Callable[[], object], *, returns: None, atomic: bool = False
    ) -> None: ...
    @overload
    async def aonce(
        self, name: str, fn: Callable[[], object], *, returns: type[T], atomic: bool = False
    ) -> T: ...
    @overload
    async def aonce(
        self, name: str, fn: Callable[[], Awaitable[T]], *, returns: object = ...
    ) -> T: ...
    @overload
    async def aonce(
        self, name: str, fn: Callable[[], T], *, returns: object = ..., atomic: bool = False
    ) -> T: ...
    async def aonce(
        self, name: str, fn: Callable[[], Any], *, returns: Any = ..., atomic: bool = False
    ) -> Any:
        """The async twin of ``once``. ``fn`` may be async too, unless the step is atomic."""
        return await run_on_loop(self.effects.steps.run, name, fn, returns, atomic=atomic)

    def aonce_stream(self, name: str, fn: Callable[[], Any]) -> AsyncIterator[Any]:
        """The async twin of ``once_stream``. Use it with ``async for``."""
        return StreamStep(self.effects, name, fn).aread()

    async def acallback(self, name: str, data: Any, *, allowed: Allowed = None) -> str:
        """The async twin of ``callback``."""
        return await run_on_loop(self.callback, name, data, allowed=allowed)

    async def aapproval(
        self,
        name: str,
        data: Any,
        *,
        choices: Iterable[str],
        allowed: Allowed = None,
        timeout: Duration | None = None,
        anywhere: bool = False,
    ) -> dict[str, str]:
        """The async twin of ``approval``."""
        call = partial(self.approval, name, data, choices=choices, allowed=allowed)
        return await run_on_loop(call, timeout=timeout, anywhere=anywhere)

    async def arevoke(self, token: str) -> bool:
        """The async twin of ``revoke``."""
        return await run_on_loop(self.revoke, token)

    async def acheck_budget(self, model: str | None = None) -> None:
        """The async twin of ``check_budget``."""
        await run_on_loop(self.check_budget, model)

    async def arecord_usage(
        self,
        model: str,
        *,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cached_tokens: int = 0,
        cache_write_tokens: int = 0,
        cost: Dollars | None = None,
        estimated: bool = False,
    ) -> None:
        """The async twin of ``record_usage``."""
        tokens = Tokens(input_tokens, output_tokens, cached_tokens, cache_write_tokens)
        await run_on_loop(self._record_usage, model, tokens, cost, estimated)

    async def aschedule(
        self,
        name: str,
        data: Any = None,
        *,
        after: Duration | None = None,
        at: datetime | None = None,
        key: str | int | None = None,
    ) -> None:
        """The async twin of ``schedule``."""
        await run_on_loop(self.schedule, name, data, after=after, at=at, key=key)

    async def aunschedule(self, name: str, key: str | int | None = None) -> None:
        """The async twin of ``unschedule``."""
        await run_on_loop(self.unschedule, name, key)

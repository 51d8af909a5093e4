"""``Channel``: one bot's handlers and options, and every operation on its conversations."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from datetime import date, datetime
from functools import partial
from itertools import islice
from typing import Any, Generic, Literal, TypeVar

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import InvalidValue
from chat_state.process.offload import in_thread, run_shielded
from chat_state.runtime import chats, usage
from chat_state.runtime.chats import Chat
from chat_state.runtime.config import StateT, StoreConfig
from chat_state.runtime.delivery import delivery_named
from chat_state.runtime.effects import Effects
from chat_state.runtime.effects.base import Context
from chat_state.runtime.effects.log import StepLog
from chat_state.runtime.engine import recovery, relay, workers
from chat_state.runtime.engine.dispatch import Dispatch
from chat_state.runtime.events.click import Action
from chat_state.runtime.events.failure import FailedTurn
from chat_state.runtime.events.fields import identifier, label, optional_identifier
from chat_state.runtime.events.handlers import Handlers, check_callable, named
from chat_state.runtime.events.kinds import Event
from chat_state.runtime.events.message import Message
from chat_state.runtime.events.notice import Notice
from chat_state.runtime.events.payload import Outcome, Speaker
from chat_state.runtime.events.timer import Timer
from chat_state.runtime.outlet import MakeOutlet
from chat_state.runtime.setup import Setup, channels
from chat_state.runtime.thread import Thread
from chat_state.runtime.transcripts import Transcripts
from chat_state.runtime.upkeep import approvals, conversations, failed, handovers, operations
from chat_state.runtime.upkeep.approvals import Approval
from chat_state.runtime.upkeep.edits import MessageEdit
from chat_state.runtime.upkeep.users import UserData
from chat_state.runtime.upkeep.watcher import watcher
from chat_state.runtime.usage import Grouping, UsageRow
from chat_state.stores import StateStore
from chat_state.stores.arguments import check_key, options_of
from chat_state.stores.records import Scope
from chat_state.stores.registry import configured

OnMessage = TypeVar("OnMessage", bound=Callable[[Thread, Message], object])
OnAction = TypeVar("OnAction", bound=Callable[[Thread, Action], object])
OnTimer = TypeVar("OnTimer", bound=Callable[[Thread, Timer], object])
OnNotice = TypeVar("OnNotice", bound=Callable[[Thread, Notice], object])
OnFailure = TypeVar("OnFailure", bound=Callable[[Thread, FailedTurn], object])


class Channel(Generic[StateT]):
    """One bot. Define it in an installed app's ``bots.py``, and give it events with ``dispatch``.

    All that it stores is kept under ``name``, which must be unique in the project.
    """

    def __init__(
        self,
        name: str,
        *,
        store: StoreConfig[StateT] | None = None,
        identify_user: Literal["platform"] | Callable[[Any], object] = "platform",
        identify_tenant: Callable[[Any], object] | None = None,
        agent: Any = None,
        delivery: Literal["inline", "background", "celery", "tasks"] = "inline",
    ) -> None:
        self.config: StoreConfig[StateT] = StoreConfig() if store is None else store
        self.delivery = delivery
        with options_of(f"Channel {name!r}"):
            self.name = check_key(name, "name")
            _check_options(self.config, identify_user, identify_tenant)
            delivered_by = delivery_named(delivery, self.config.rules)
            self.setup = Setup(
                name=self.name,
                adapter=self.config.adapter,
                rules=delivered_by.rules,
                handlers=Handlers(self.name),
                delivery=delivered_by,
                identify_user=identify_user if callable(identify_user) else None,
                identify_tenant=identify_tenant,
                make_agent=_agent_factory(agent),
                sender=self,
            )
        self.transcripts = Transcripts(self.setup)
        if channels.setdefault(self.name, self) is not self:
            raise ImproperlyConfigured(f"Two channels have the name {self.name!r}.")

    def __repr__(self) -> str:
        return f"<Channel {self.name!r}>"

    @property
    def store(self) -> StateStore:
        """The store that the channel uses."""
        return self.setup.store

    @property
    def scope(self) -> Scope:
        """The channel within its store."""
        return self.setup.scope

    # Handlers

    def on_message(self, handler: OnMessage) -> OnMessage:
        """Register the handler for messages in subscribed conversations.

        It gets mentions too, unless ``on_mention`` is set.
        """
        self.setup.handlers.add("on_message", handler)
        return handler

    def on_mention(self, handler: OnMessage) -> OnMessage:
        """Register the handler for mentions and direct messages, with or without a subscription."""
        self.setup.handlers.add("on_mention", handler)
        return handler

    def on_action(self, name: str) -> Callable[[OnAction], OnAction]:
        """Register the handler for clicks on the callbacks and approvals with this name."""
        return self._named("on_action", name)

    def on_timer(self, name: str) -> Callable[[OnTimer], OnTimer]:
        """Register the handler for the timers that ``thread.schedule`` set with this name."""
        return self._named("on_timer", name)

    def on_notice(self, name: str) -> Callable[[OnNotice], OnNotice]:
        """Register the handler for the notices with this name, which your own code dispatches."""
        return self._named("on_notice", name)

    def _named(self, decorator: str, name: str) -> Callable[[Any], Any]:
        with options_of(f"Channel {self.name!r}"):
            decorator = named(decorator, check_key(name, f"The name in @{decorator}(name)"))

        def register(handler: Any) -> Any:
            self.setup.handlers.add(decorator, handler)
            return handler

        return register

    def on_failure(self, handler: OnFailure) -> OnFailure:
        """Register the handler for failures. It runs once per failed turn, as a turn of its own."""
        self.setup.handlers.add("on_failure", handler)
        return handler

    def add_outlet(self, prefix: str, outlet: MakeOutlet) -> None:
        """Send the replies of conversations whose keys start with ``prefix`` to this ``Outlet``."""
        with options_of(f"Channel {self.name!r}"):
            if not isinstance(prefix, str):
                raise InvalidValue("add_outlet takes the start of its keys, such as 'sms:'.")
            check_callable(outlet, "An outlet, such as a subclass of Outlet,", "channel", "key")
        self.setup.outlets.by_prefix[prefix] = outlet

    # Conversations

    def dispatch(self, event: Event) -> Outcome:
        """Record the event, then run it or have it run. Never waits for a turn elsewhere."""
        return self._dispatch(event).run()

    def _dispatch(self, event: Event) -> Dispatch:
        dispatch = Dispatch(self.setup, event)
        if self.setup.delivery.runs_in_pool:
            watcher.start()
        return dispatch

    def thread(
        self, conversation: str, *, user_id: str | None = None, platform: str | None = None
    ) -> Thread[StateT]:
        """Return a ``Thread`` to use outside a turn, for the state, subscription and tokens."""
        key = identifier(conversation, "conversation")
        platform = None if platform is None else label(platform, "platform")
        speaker = Speaker(optional_identifier(user_id, "user_id"), None, platform)
        workers.start(self.setup)
        return Thread(
            Effects(Context(self.setup, self.scope.conversation(key), speaker, StepLog()))
        )

    def chats(
        self,
        user_id: str | None = None,
        *,
        search: str = "",
        needs_staff: bool | None = None,
        limit: int = 50,
        before: Chat | datetime | None = None,
    ) -> list[Chat]:
        """The conversations that have a transcript, or those that one user began, latest first.

        ``search`` keeps those with all of its words. ``before`` is the last chat of a page.
        ``needs_staff`` keeps those that are in the inbox, or those that are not.
        """
        return chats.page(self.setup, user_id, search, needs_staff, limit, before)

    def usage(
        self,
        *,
        user_id: str | None = None,
        tenant: str | None = None,
        since: date | None = None,
        until: date | None = None,
        by: Grouping | Iterable[Grouping] = (),
    ) -> list[UsageRow]:
        """Add up the requests to models: in one row, or grouped as ``by`` says.

        ``by`` takes "day", "model", "user" and "tenant". Whole UTC days are counted, from the day
        of ``since`` through the day of ``until``.
        """
        return usage.read(self.setup, user_id, tenant, since, until, by)

    def edit_message(
        self,
        conversation: str,
        id: str,
        text: str,
        *,
        platform: str = "web",
        data: Any = ...,
        actor: str | None = None,
    ) -> bool:
        """Change a message's text in the transcript and in its turn, and say whether it was found.

        It starts no turn. With ``data``, that replaces the data of a message that still waits.
        With its author as ``actor``, their erasure finds an edit that came before its message.
        """
        changes = {"text": text} | ({} if data is ... else {"data": data})
        return MessageEdit(self.setup, conversation, id, platform, changes, actor).apply()

    def delete_message(self, conversation: str, id: str, *, platform: str = "web") -> bool:
        """Take a message out of the transcript and the queue, and say whether it was found."""
        return MessageEdit(self.setup, conversation, id, platform, None).apply()

    # Staff

    def take_over(self, conversation: str, staff: str) -> bool:
        """Give the conversation to ``staff``, and stop the running answer.

        Until ``hand_back``, messages go only into the transcript. Returns False if someone other
        than ``staff`` has the conversation.
        """
        return handovers.take_over(self.setup, conversation, staff)

    def hand_back(self, conversation: str) -> bool:
        """Take the conversation out of the inbox, and let handlers answer again.

        Returns False if it was not in the inbox.
        """
        return handovers.hand_back(self.setup, conversation)

    def approvals(self, conversation: str | None = None) -> list[Approval]:
        """The open approvals of the channel, or of one conversation, oldest first."""
        return approvals.open_approvals(self.setup, conversation)

    def decide(self, id: str, choice: str, *, by: str) -> Outcome:
        """Decide any approval as a click would, whoever is allowed. ``by`` is who decides."""
        return approvals.decide(self.setup, id, choice, by, self.dispatch)

    # Operations

    def resume(self) -> int:
        """Run, in this process, the turns that are due. Returns how many ran."""
        return recovery.resume(self.setup)

    def cancel(self, conversation: str, *, turn_id: str | None = None) -> int:
        """Stop the running turn, discard the waiting messages, and count both. Clicks stay.

        With a ``turn_id``, only that turn ends, so a Stop that comes late ends no newer one.
        """
        return operations.cancel(self.setup, conversation, turn_id)

    def failed(self) -> list[FailedTurn]:
        """The turns that wait for ``retry`` or ``discard``, oldest first."""
        return failed.failed(self.setup)

    def retry(self, turn_id: str, *, fresh: bool = False) -> bool:
        """Queue a failed turn again. False if this channel has no such failed turn.

        With ``fresh`` it reads the present state, not what it read before. Its steps stay done.
        """
        return failed.retry(self.setup, turn_id, fresh)

    def retry_failed(self, conversation: str | None = None, *, fresh: bool = False) -> int:
        """Queue all failed turns again, in their order of arrival, and count them."""
        return failed.retry_failed(self.setup, conversation, fresh)

    def discard(self, turn_id: str) -> bool:
        """Delete a failed turn, unanswered. False if this channel has no such failed turn."""
        return failed.discard(self.setup, turn_id)

    def export_user(self, user_id: str) -> dict[str, Any]:
        """A user's transcripts, stored turns, actions and private conversations, as JSON."""
        return UserData.in_channel(self.setup, user_id).export()

    def erase_user(self, user_id: str) -> dict[str, int]:
        """Delete all that ``export_user`` gives. It counts the entries, turns and actions."""
        return UserData.in_channel(self.setup, user_id).erase()

    def conversations(self, prefix: str = "", *, user_id: str | None = None) -> Iterator[str]:
        """Yield the keys of the conversations for which anything is stored, in no order.

        With ``user_id``, only that user's data counts.
        """
        return conversations.keys(self.setup, prefix, user_id)

    def erase_conversation(self, conversation: str) -> dict[str, int]:
        """Delete a conversation's data, and count it.

        That is its state, subscription, turns, timers, actions and entries.
        """
        where = self.scope.conversation(identifier(conversation, "conversation"))
        self.setup.storage.conversion.complete(self.scope)
        relay.catch_up([self.setup])
        return conversations.erase(self.store, where)

    # Async twins

    async def adispatch(self, event: Event) -> Outcome:
        """The async twin of ``dispatch``."""
        return await run_shielded(self._dispatch(event).run)

    async def achats(
        self,
        user_id: str | None = None,
        *,
        search: str = "",
        needs_staff: bool | None = None,
        limit: int = 50,
        before: Chat | datetime | None = None,
    ) -> list[Chat]:
        """The async twin of ``chats``."""
        read = partial(chats.page, self.setup, user_id, search, needs_staff, limit, before)
        return await run_shielded(in_thread, self.store, read)

    async def ausage(
        self,
        *,
        user_id: str | None = None,
        tenant: str | None = None,
        since: date | None = None,
        until: date | None = None,
        by: Grouping | Iterable[Grouping] = (),
    ) -> list[UsageRow]:
        """The async twin of ``usage``."""
        read = partial(usage.read, self.setup, user_id, tenant, since, until, by)
        return await run_shielded(in_thread, self.store, read)

    async def aedit_message(
        self,
        conversation: str,
        id: str,
        text: str,
        *,
        platform: str = "web",
        data: Any = ...,
        actor: str | None = None,
    ) -> bool:
        """The async twin of ``edit_message``."""
        edit = partial(self.edit_message, platform=platform, data=data, actor=actor)
        return await run_shielded(edit, conversation, id, text)

    async def adelete_message(self, conversation: str, id: str, *, platform: str = "web") -> bool:
        """The async twin of ``delete_message``."""
        return await run_shielded(self.delete_message, conversation, id, platform=platform)

    async def atake_over(self, conversation: str, staff: str) -> bool:
        """The async twin of ``take_over``."""
        return await run_shielded(self.take_over, conversation, staff)

    async def ahand_back(self, conversation: str) -> bool:
        """The async twin of ``hand_back``."""
        return await run_shielded(self.hand_back, conversation)

    async def aapprovals(self, conversation: str | None = None) -> list[Approval]:
        """The async twin of ``approvals``."""
        return await run_shielded(in_thread, self.store, self.approvals, conversation)

    async def adecide(self, id: str, choice: str, *, by: str) -> Outcome:
        """The async twin of ``decide``."""
        return await run_shielded(self.decide, id, choice, by=by)

    async def aresume(self) -> int:
        """The async twin of ``resume``."""
        return await run_shielded(self.resume)

    async def acancel(self, conversation: str, *, turn_id: str | None = None) -> int:
        """The async twin of ``cancel``."""
        return await run_shielded(self.cancel, conversation, turn_id=turn_id)

    async def afailed(self) -> list[FailedTurn]:
        """The async twin of ``failed``."""
        return await run_shielded(in_thread, self.store, self.failed)

    async def aretry(self, turn_id: str, *, fresh: bool = False) -> bool:
        """The async twin of ``retry``."""
        return await run_shielded(self.retry, turn_id, fresh=fresh)

    async def aretry_failed(self, conversation: str | None = None, *, fresh: bool = False) -> int:
        """The async twin of ``retry_failed``."""
        return await run_shielded(self.retry_failed, conversation, fresh=fresh)

    async def adiscard(self, turn_id: str) -> bool:
        """The async twin of ``discard``."""
        return await run_shielded(self.discard, turn_id)

    async def aexport_user(self, user_id: str) -> dict[str, Any]:
        """The async twin of ``export_user``."""
        return await run_shielded(in_thread, self.store, self.export_user, user_id)

    async def aerase_user(self, user_id: str) -> dict[str, int]:
        """The async twin of ``erase_user``."""
        return await run_shielded(self.erase_user, user_id)

    async def aconversations(
        self, prefix: str = "", *, user_id: str | None = None
    ) -> AsyncIterator[str]:
        """The async twin of ``conversations``."""
        keys = self.conversations(prefix, user_id=user_id)
        while page := await run_shielded(lambda: list(islice(keys, 1000))):
            for key in page:
                yield key

    async def aerase_conversation(self, conversation: str) -> dict[str, int]:
        """The async twin of ``erase_conversation``."""
        return await run_shielded(self.erase_conversation, conversation)


def _check_options(config: object, identify_user: object, identify_tenant: object) -> None:
    if not isinstance(config, StoreConfig):
        raise InvalidValue("store must be a StoreConfig. A store goes in its adapter.")
    if isinstance(alias := config.adapter, str) and alias not in configured():
        raise InvalidValue(f"adapter {alias!r} is not an alias in the CHAT_STATE setting.")
    if identify_user != "platform":
        check_callable(identify_user, "identify_user, unless it is 'platform',", "event")
    if identify_tenant is not None:
        check_callable(identify_tenant, "identify_tenant", "event")
    elif any(budget.per == "tenant" for budget in config.budgets):
        raise InvalidValue("A Budget(per='tenant') needs the channel to have identify_tenant.")


def _agent_factory(agent: Any) -> Callable[[str], Any] | None:
    if agent is None:
        return None
    clone = None if isinstance(agent, type) else getattr(agent, "clone", None)
    maker = clone or agent
    if not callable(maker) or iscoroutinefunction(maker):
        raise InvalidValue(
            "agent must be a sync factory that takes the conversation, or have a sync clone() "
            "method: turns that shared one instance would see each other's messages."
        )
    if clone:
        check_callable(clone, "agent.clone")
        return lambda conversation: clone()
    check_callable(agent, "agent", "conversation")
    return maker  # type: ignore[no-any-return]

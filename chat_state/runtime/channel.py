"""``Channel``: one bot's handlers and options, and every operation on its conversations."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, Generic, Literal, TypeVar

from chat_state.exceptions import InvalidValue
from chat_state.process.callers import run_blocking, run_on_loop
from chat_state.process.offload import offload
from chat_state.runtime import interventions, recovery, registry
from chat_state.runtime.agents import agent_factory
from chat_state.runtime.config import StateT, StoreConfig, check_callable, options_of
from chat_state.runtime.dispatch import Dispatch
from chat_state.runtime.events import (
    Action,
    Event,
    Message,
    Outcome,
    identifier,
    label,
    optional_identifier,
)
from chat_state.runtime.handlers import Handlers, action_decorator
from chat_state.runtime.interventions import FailedTurn
from chat_state.runtime.steps import Steps
from chat_state.runtime.thread import Speaker, Thread
from chat_state.runtime.transcripts import Transcripts
from chat_state.runtime.user_data import UserData
from chat_state.stores import StateStore, get_store
from chat_state.stores.arguments import check_key
from chat_state.stores.records import Scope
from chat_state.stores.registry import configured

OnMessage = TypeVar("OnMessage", bound=Callable[[Thread, Message], object])
OnAction = TypeVar("OnAction", bound=Callable[[Thread, Action], object])


class Channel(Generic[StateT]):
    def __init__(
        self,
        name: str,
        *,
        store: StoreConfig[StateT] | None = None,
        identify_user: Literal["platform"] | Callable[[Any], object] = "platform",
        agent: Any = None,
        delivery: Literal["inline", "celery"] = "inline",
    ) -> None:
        self.config: StoreConfig[StateT] = StoreConfig() if store is None else store
        self.identify_user, self.delivery = identify_user, delivery
        with options_of(f"Channel {name!r}"):
            self.name = check_key(name, "name")
            self.make_agent = agent_factory(agent)
            self._check_options()
        self.handlers = Handlers(name)
        self.transcripts = Transcripts(self)
        registry.register(self)

    def _check_options(self) -> None:
        if not isinstance(self.config, StoreConfig):
            raise InvalidValue("store must be a StoreConfig. A store goes in its adapter.")
        if isinstance(alias := self.config.adapter, str) and alias not in configured():
            raise InvalidValue(f"adapter {alias!r} is not an alias in the CHAT_STATE setting.")
        if self.identify_user != "platform":
            check_callable(self.identify_user, "identify_user, unless it is 'platform',", "event")
        if self.delivery not in ("inline", "celery"):
            raise InvalidValue(f"delivery must be 'inline' or 'celery', not {self.delivery!r}.")
        if self.delivery == "celery" and not find_spec("celery"):
            raise InvalidValue("delivery='celery' needs Celery: install the 'celery' extra.")

    def __repr__(self) -> str:
        return f"<Channel {self.name!r}>"

    @property
    def store(self) -> StateStore:
        """Looked up each time, so that it follows ``override_settings``."""
        adapter = self.config.adapter
        return get_store(adapter) if isinstance(adapter, str) else adapter

    @property
    def scope(self) -> Scope:
        return Scope.of(self.store.key_prefix, self.name)

    # Handlers

    def on_message(self, handler: OnMessage) -> OnMessage:
        """Every message of a subscribed conversation, and mentions unless ``on_mention`` is set."""
        self.handlers.add("on_message", handler)
        return handler

    def on_mention(self, handler: OnMessage) -> OnMessage:
        self.handlers.add("on_mention", handler)
        return handler

    def on_action(self, name: str) -> Callable[[OnAction], OnAction]:
        with options_of(f"Channel {self.name!r}"):
            decorator = action_decorator(check_key(name, "The name in @on_action(name)"))

        def register(handler: OnAction) -> OnAction:
            self.handlers.add(decorator, handler)
            return handler

        return register

    # Conversations

    def dispatch(self, event: Event) -> Outcome:
        """Record the event, then run it or have it run. Never waits for a turn elsewhere."""
        return run_blocking(Dispatch(self, event).run)

    def thread(
        self, conversation: str, *, user_id: str | None = None, platform: str | None = None
    ) -> Thread[StateT]:
        """A conversation's state, subscription and tokens, outside a turn."""
        place = self.scope.conversation(identifier(conversation, "conversation"))
        platform = None if platform is None else label(platform, "platform")
        speaker = Speaker(optional_identifier(user_id, "user_id"), None, platform)
        return Thread(self, place, speaker, Steps())

    # Operations

    def resume(self) -> int:
        """Run, in this process, the turns that nobody holds. Returns how many ran."""
        return run_blocking(lambda caller: recovery.resume(self, caller))

    def failed(self) -> list[FailedTurn]:
        return interventions.failed(self)

    def retry(self, turn_id: str) -> bool:
        """Queue a failed turn again. False if this channel has no such failed turn."""
        return run_blocking(lambda caller: interventions.retry(self, caller, turn_id))

    def discard(self, turn_id: str) -> bool:
        return interventions.discard(self.store, self.scope, turn_id)

    def export_user(self, user_id: str) -> dict[str, Any]:
        return UserData.of(self.store, self.name, user_id).export()

    def erase_user(self, user_id: str) -> dict[str, int]:
        """Delete a user's transcripts, stored turns and actions, and count them."""
        return UserData.of(self.store, self.name, user_id).erase()

    # Async twins

    async def adispatch(self, event: Event) -> Outcome:
        return await run_on_loop(Dispatch(self, event).run)

    async def aresume(self) -> int:
        return await run_on_loop(lambda caller: recovery.resume(self, caller))

    async def afailed(self) -> list[FailedTurn]:
        return await offload(self.failed)

    async def aretry(self, turn_id: str) -> bool:
        return await run_on_loop(lambda caller: interventions.retry(self, caller, turn_id))

    async def adiscard(self, turn_id: str) -> bool:
        return await offload(self.discard, turn_id)

    async def aexport_user(self, user_id: str) -> dict[str, Any]:
        return await offload(self.export_user, user_id)

    async def aerase_user(self, user_id: str) -> dict[str, int]:
        return await offload(self.erase_user, user_id)

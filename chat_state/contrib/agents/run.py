"""One run of an agent, which may have begun in the turn that asked for an approval."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from pydantic_core import to_json

from chat_state import Action, Message, Notice, Thread, Timer, TranscriptEntry
from chat_state.contrib.agents import files, notes
from chat_state.contrib.agents.approvals import UNKNOWN, Approvals, NeedsApproval, question
from chat_state.contrib.agents.client_tools import ClientTools
from chat_state.contrib.agents.coverage import COVERS, Coverage
from chat_state.contrib.agents.dialect import DENIED, Dialect, Result, as_text, encodable
from chat_state.contrib.agents.draft_builder import DraftBuilder
from chat_state.contrib.agents.errors import CannotReplay, must_reach_the_turn
from chat_state.contrib.agents.history import History, Window
from chat_state.contrib.agents.notes import Note, Notes
from chat_state.contrib.agents.own_messages import OwnMessages
from chat_state.contrib.agents.reply import Call, Reply
from chat_state.contrib.agents.request import Request
from chat_state.contrib.agents.state import KeptState
from chat_state.contrib.agents.steps import Record, RunSteps, check_not_removed
from chat_state.exceptions import ChatStateError, InvalidValue
from chat_state.process.offload import UserCodeExecutor
from chat_state.process.user_code import call_user
from chat_state.process.waiting import run_on_loop
from chat_state.runtime import causes
from chat_state.runtime.effects.entries import STEPS
from chat_state.runtime.replies import markdown
from chat_state.runtime.replies.content import PlainText
from chat_state.runtime.retry import mark_final
from chat_state.stores.arguments import check_count
from chat_state.stores.codec import decode, dump
from chat_state.stores.ids import digest

Event = Message | Action | Timer | Notice
MakeQuestion = Callable[[list[Call]], str | Awaitable[str]]
Invoke = Callable[[list[Any]], Awaitable[Any]]
"""Runs the agent on these messages, and gives its output."""

_GO_ON = "Go on."
"""The prompt when no person spoke last, as after a click."""
_BEGINNING = "[The conversation so far, or its last part.]"
"""Some APIs refuse a history that starts with the model's own words."""
_NOTICE = "[A notice from the site, not from the user] {}: {}"
_NOT_KEPT = "This call ran, but its result could not be kept."


class RunOptions(NamedTuple):
    """The options of ``run`` and ``stream`` that are not passed on to the framework."""

    prompt: Any
    history: int
    history_size: int
    name: str
    approval: Mapping[str, Any] | None
    ask: MakeQuestion | None
    client_tools: Collection[str] = ()


class Run:
    """One run of an agent, with its history, steps, notes and approvals.

    ``Framework.answer`` is given one.
    """

    def __init__(
        self,
        thread: Thread,
        event: Event,
        dialect: Dialect,
        options: RunOptions,
        draft_builder: DraftBuilder | None,
    ) -> None:
        """``options.prompt`` must have been converted to JSON already."""
        if isinstance(event, Notice) and not options.prompt:
            options = options._replace(prompt=_NOTICE.format(event.name, dump(event.data)))
        self.thread, self._event, self._dialect, self._options = thread, event, dialect, options
        self._setup = thread.effects.context.setup
        self._window = Window(
            check_count(options.history, "history", least=0),
            check_count(options.history_size, "history_size"),
        )
        self.approvals = Approvals(thread, event, options.name)
        carried = self.approvals.carried
        self.id = carried.get("run") or digest(thread.effects.log.turn_id, options.name)[:16]
        self.steps = RunSteps(thread, options.name, dialect, carried.get(STEPS, {}))
        self._coverage = Coverage(thread, dialect, self.id, carried.get(COVERS))
        written, size = carried.get("notes", ()), self._window.size
        self.notes = Notes(thread, dialect, self.id, written, size, self._coverage)
        self.draft_builder = self.notes.draft_builder = draft_builder
        self.client = ClientTools(event, options.client_tools, self.approvals)
        if draft_builder:
            draft_builder.client_tools = self.client.tools
        self._first_turn = carried.get("turn") or thread.turn_id or ""
        self._reader = files.FileReader(thread, dialect)
        self.is_requesting = False
        """Whether the agent's last request has got no response."""
        self._has_response = False
        self.allows_stop_later = bool(carried)
        """Whether a click's turn may be stopped once its approved calls have returned."""
        self._cuts: Note = {}
        self.state = KeptState(thread, self.id, f"{dialect.name} {options.name}")
        self.cache_key = thread.effects.context.conversation.id
        """A key for prompt caches.

        It is the same in all of the conversation's turns, and tells a provider nothing about the
        conversation.
        """
        self.default_question: Callable[[list[Call]], str] = question
        retry = self._setup.rules.retry
        self.is_retried = bool(retry and retry.attempts > 1)
        """Whether a failed turn is retried. If so, the provider's client should not retry too."""

    async def answer(self, invoke: Invoke) -> Reply:
        """Run the agent on the history with ``invoke``, and return its answer or its question.

        If the provider refuses the history, ``invoke`` is called again with a short one.
        """
        check_not_removed(self.approvals.carried)
        if self.approvals.not_run and self._setup.rules.budgets:
            await self._check_budget_once()
        messages = await self._messages()
        await self._note_start()
        try:
            try:
                output = await self._try_twice(invoke, messages)
            except NeedsApproval as needed:
                return await self._ask(needed.calls)
            except Exception as error:
                if not isinstance(error, self._dialect.stop_errors):
                    await self.steps.wait()
                return await self._fail(error)
        finally:
            self.steps.cancel()
        text = output if isinstance(output, str) else to_json(output, fallback=str).decode()
        return await self._reply(text, output=output)

    async def _check_budget_once(self) -> None:
        """Raise ``OverBudget`` before approved calls run, as no model could then tell of them.

        A rerun does not repeat a check that has passed, since by then the calls may have run.
        """
        key = "budget check"
        if not await self.steps.find(key):
            await self.thread.acheck_budget()
            await self.steps.keep(key, {})
        self.steps.forget(key)

    # For the framework's module

    def request(self, models: Sequence[str], sent: object, *, is_main: bool = True) -> Request:
        """Return a ``Request`` to a "provider:model", or to the first of several that answers.

        ``sent`` has its messages, for an estimate. ``is_main`` is False for a request that a tool
        or a guardrail makes.
        """
        hooks = (self._on_request, self._on_response) if is_main else ()
        return Request(self.thread, models, sent, *hooks)

    def shortened(self, result: Any) -> Any:
        """Return a tool's result, shortened if a provider has refused the full history."""
        return (
            self.steps.shortened({"result": result})["result"] if self._window.is_plain else result
        )

    def _on_request(self) -> None:
        if self.allows_stop_later and not (self.approvals.are_waiting or self.steps.are_running):
            self.thread.effects.steps.allow_stop()
            self.allows_stop_later = False
        self.is_requesting = True

    def _on_response(self) -> None:
        self.is_requesting, self._has_response = False, True

    async def find_response(self, key: str) -> Record | None:
        """Return the response that ``steps.keep`` stored under this key earlier, or None."""
        if (record := await self.steps.find(key)) is None:
            return None
        if "not_kept" in record:
            raise CannotReplay(f"The model's response could not be kept. {record['not_kept']}")
        self._has_response = True
        return record

    @staticmethod
    def executor() -> Executor:
        """Return an executor in which the user's sync functions can use the ORM as handlers do."""
        return UserCodeExecutor()

    @staticmethod
    async def call(fn: Callable[[], Any]) -> Any:
        """Call a sync function of the user's, so that it can use the ORM as a handler does."""
        return await run_on_loop(call_user, fn)

    async def tool(
        self, key: str, work: Callable[[], Awaitable[Record]], call_id: str | None = None
    ) -> tuple[Record, bool]:
        """Run a tool call once, as a step.

        Return its record, and whether that is fresh. A fresh record has just come from ``work``,
        and is not shortened. With a ``call_id``, the call's result goes into the transcript.
        """
        is_new = not await self.steps.find(key)

        async def perform() -> Record:
            record = await self.steps.make(key, work)
            if call_id and ("result" in record or "not_kept" in record):
                value = self._dialect.with_file_names(record.get("result", _NOT_KEPT))
                await self.notes.result(Result(call_id, value, record.get("fields", {})))
            return record

        record = await self.steps.shielded(perform())
        if "not_kept" in record:
            raise CannotReplay(
                f"The agent's {key} ran, but its result cannot be kept. {record['not_kept']}"
            )
        shown = self.steps.shortened(record) if self._window.is_plain and call_id else record
        return shown, is_new and shown is record

    async def refusals(self, calls: Mapping[str, Call]) -> dict[str, str | None]:
        """Return, by key, None for each call that may run, or else what to tell the model.

        The calls are those that need approval. If nobody has decided yet, this raises an error that
        ends the run with the question.
        """
        undecided = {
            key: call
            for key, call in calls.items()
            if key not in self.approvals.decisions
            and "result" not in (await self.steps.find(key) or ())  # It ran before it needed one.
        }
        if undecided:
            raise NeedsApproval(undecided)
        return {key: self.approvals.refusal(key) for key in calls}

    # Building the prompt

    async def _messages(self) -> list[Any]:
        say, prompt = self._dialect.message, self._options.prompt
        own = OwnMessages(self.thread, self._dialect, self._event)
        if own.have_words and self.thread.user_id and not self._setup.rules.keeps_transcripts:
            raise ImproperlyConfigured(
                "An agent reads its messages from the transcript. Give the channel "
                "StoreConfig(transcripts=TranscriptsConfig())."
            )
        history = History(
            self.thread,
            self._dialect,
            self._window,
            self._is_replayed,
            self._reader,
            self._first_turn,
            self._coverage,
            own,
        )
        messages = await history.read()
        self._cuts = {"cuts": history.cuts} if history.cuts else {}
        if prompt:
            messages.append(say("user", self._prompt_text() if self._window.is_plain else prompt))
        if not (messages and self._dialect.is_prompt(messages[-1])):
            messages.append(say("user", _GO_ON))
        if not self._dialect.is_prompt(messages[0]):
            messages.insert(0, say("user", _BEGINNING))
        return [*map(encodable, messages)]

    def _is_replayed(self, entry: TranscriptEntry, note: Note) -> bool:
        is_needed = note.get("mark") == notes.PROMPT and not self._options.prompt
        return note.get("run") == self.id and not is_needed

    def _prompt_text(self) -> str:
        return as_text(self._dialect.with_file_names(self._options.prompt))

    async def _note_start(self) -> None:
        if prompt := self._options.prompt:
            message = self._dialect.message("user", prompt)
            await self.notes.messages(
                "prompt", [message], mark=notes.PROMPT, text=self._prompt_text()
            )
        if self.approvals.carried:
            standing = UNKNOWN if self.approvals.is_approved else DENIED
            await self.notes.write(f"decision {len(self.approvals.decisions)}", unanswered=standing)

    async def _try_twice(self, invoke: Invoke, messages: list[Any]) -> Any:
        """Invoke the agent, and again with a short history if the provider refuses a request.

        The second try replays what the first has done.
        """
        try:
            return await invoke(messages)
        except Exception as error:
            if not (self.is_requesting and causes.cause_of(error) == "refused"):
                raise
            self._window = self._window.short()
            if (short := await self._messages()) == messages and not self._has_response:
                raise
        return await invoke(short)

    # Ending the run

    async def _ask(self, calls: Mapping[str, Call]) -> Reply:
        in_browser = self.client.keys_among(calls)
        shown = [call for key, call in calls.items() if key not in in_browser]
        text = (
            await run_on_loop(call_user, self._options.ask or self.default_question, shown)
            if shown
            else ""
        )
        if not isinstance(text, str):
            raise InvalidValue(f"ask must return the question's text, not {type(text).__name__}.")
        carry = {
            "run": self.id,
            "turn": self._first_turn,
            STEPS: self.steps.to_carry(),
            **self.steps.note,
            "notes": sorted(self.notes.written),
            **self.client.to_carry(calls),
        }
        if self.steps.may_quote:
            carry[COVERS] = await run_on_loop(self._coverage.so_far)
        terms = dict(self._options.approval or {})
        if not shown:  # Only this user's browser can answer, whoever approves the agent's calls.
            actor = self.thread.effects.context.speaker.actor
            terms = {"timeout": terms.get("timeout"), "allowed": actor and [actor]}
        buttons, action_id = await self.approvals.ask(calls, carry, terms, replaces=bool(shown))
        if self.steps.may_quote:
            await run_on_loop(self.notes.remove_if_outdated, action_id)
        return await self._reply(text, buttons, asked=action_id, tools=[c.name for c in shown])

    async def _reply(
        self, text: str, buttons: dict[str, str] | None = None, output: Any = None, **note: Any
    ) -> Reply:
        warning = self.approvals.warning()
        if self.draft_builder:  # The warning comes last, since the text has been shown.
            paragraphs = markdown.escape(text) if buttons else text, markdown.escape(warning)
            data = None if isinstance(output, str | None) else decode(text)
            text = self.draft_builder.end(
                "\n\n".join(filter(None, paragraphs)), asks=bool(buttons), data=data
            )
        else:
            text = "\n\n".join(filter(None, (warning, text)))
            text = PlainText(text) if buttons else text
        if self._window.is_plain:
            note["mark"] = notes.SHORT
        await self.notes.reply(text, self.state, **note, **self._cuts)
        return Reply(text, buttons or {}, output, self.steps.usage())

    async def _fail(self, error: Exception) -> Reply:
        cause = causes.cause_of(error) if self.is_requesting else causes.cause_in_a_tool(error)
        if cause in ("busy", "unreachable"):
            raise causes.error_to_raise(error, cause)
        is_final = isinstance(error, self._dialect.final_errors) and not self.is_requesting
        if self.approvals.not_run and isinstance(error, self._dialect.invalid_call_errors):
            await self.notes.write("misfit", unanswered=self.approvals.warning())
            return await self._reply("")
        if self._objects_to_the_words(error, cause):
            await self.notes.write("left out", mark=notes.LEFT_OUT)
        if is_final or cause or isinstance(error, self._dialect.guard_errors):
            mark_final(error)
        raise error

    def _objects_to_the_words(self, error: Exception, cause: causes.Cause | None) -> bool:
        """Whether the error rejects the user's words, which later histories then leave out.

        A guard of the user's own can raise anything, before the first request.
        """
        if isinstance(error, self._dialect.guard_errors):
            return True
        if self.is_requesting:
            return cause == "refused"
        is_ours = isinstance(error, ChatStateError) or must_reach_the_turn(error)
        return not (self._has_response or is_ours or cause == "no credit")

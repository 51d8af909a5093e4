"""One run of an agent, which may have begun in the turn that asked for an approval."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from pydantic_core import to_json

from chat_state import Action, File, Message, Notice, Thread, Timer, TranscriptEntry
from chat_state.contrib._agents import errors, files, notes
from chat_state.contrib._agents.approvals import DENIED, UNKNOWN, Approvals, NeedsApproval, question
from chat_state.contrib._agents.client_tools import ClientTools
from chat_state.contrib._agents.dialect import Dialect, Result, as_text, encodable
from chat_state.contrib._agents.errors import CannotReplay
from chat_state.contrib._agents.history import History, Window
from chat_state.contrib._agents.notes import Note, Notes
from chat_state.contrib._agents.reply import Call, Reply
from chat_state.contrib._agents.steps import Record, Steps
from chat_state.contrib._agents.writing import Writing
from chat_state.exceptions import ChatStateError, InvalidValue
from chat_state.process.user_code import call_user
from chat_state.process.waiting import run_on_loop
from chat_state.runtime.replies import markdown
from chat_state.runtime.replies.content import PlainText
from chat_state.runtime.retry import mark_final, mark_outage
from chat_state.stores.arguments import check_count
from chat_state.stores.codec import decode, dump
from chat_state.stores.ids import digest

Event = Message | Action | Timer | Notice
Ask = Callable[[list[Call]], str | Awaitable[str]]
Framework = Callable[[list[Any]], Awaitable[Any]]
"""Runs the agent on these messages, and gives its output."""

_GO_ON = "Go on."
"""The prompt when no person spoke last, as after a click."""
_BEGINNING = "[The conversation so far, or its last part.]"
"""Some APIs refuse a history that starts with the model's own words."""
_NOTICE = "[A notice from the site, not from the user] {}: {}"
_NOT_KEPT = "This call ran, but its result could not be kept."


class Options(NamedTuple):
    """Those of ``run`` that are ours."""

    prompt: Any
    history: int
    history_size: int
    name: str
    approval: Mapping[str, Any] | None
    ask: Ask | None
    client_tools: Collection[str] = ()


class Run:
    def __init__(
        self,
        thread: Thread,
        event: Event,
        dialect: Dialect,
        options: Options,
        writing: Writing | None,
    ) -> None:
        """The ``prompt`` of the options is JSON here."""
        if isinstance(event, Notice) and not options.prompt:
            options = options._replace(prompt=_NOTICE.format(event.name, dump(event.data)))
        self._thread, self._event, self._dialect, self._options = thread, event, dialect, options
        self._setup = thread.effects.context.setup
        self._window = Window(
            check_count(options.history, "history", least=0),
            check_count(options.history_size, "history_size"),
        )
        self.approvals = Approvals(thread, event, options.name)
        carried = self.approvals.carried
        self.id = carried.get("run") or digest(thread.effects.log.turn_id, options.name)[:16]
        self.steps = Steps(thread, options.name, dialect, carried.get("steps", {}))
        self.notes = Notes(thread, dialect, self.id, carried.get("notes", ()), self._window.size)
        self.writing = self.notes.writing = writing
        self.client = ClientTools(event, options.client_tools, self.id, carried)
        if writing:
            writing.client_tools = self.client.tools
        self._first_turn = carried.get("turn") or thread.turn_id or ""
        self._reader = files.Reader(thread, dialect)
        self._own_files: list[Any] = []
        """As parts of a user's content. No entry has them, so they go when their message does."""
        self.is_requesting = False
        """Whether the agent's last request has got no response."""
        self.has_response = False
        retry = self._setup.rules.retry
        self.is_retried = bool(retry and retry.attempts > 1)
        """If so, the provider's client should not retry too."""

    async def answer(self, framework: Framework) -> Reply:
        if sent := self._sent_files():
            self._reader.room = self._window.size
            self._own_files = await run_on_loop(self._reader.parts, sent, is_earlier=False)
        messages = await self._messages()
        await self._note_start()
        try:
            try:
                output = await self._try_twice(framework, messages)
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

    # For the framework's module

    async def tool(
        self, key: str, work: Callable[[], Awaitable[Record]], call_id: str | None = None
    ) -> tuple[Record, bool]:
        """A call's record, and whether ``work`` has just given it whole.

        With a ``call_id``, its result goes into the transcript.
        """
        is_new = not await self.steps.find(key)

        async def perform() -> Record:
            record = await self.steps.make(key, work)
            if call_id and ("result" in record or "not_kept" in record):
                value = self._dialect.named(record.get("result", _NOT_KEPT))
                await self.notes.result(Result(call_id, value, record.get("fields", {})))
            return record

        record = await self.steps.to_its_end(perform())
        if "not_kept" in record:
            raise CannotReplay(
                f"The agent's {key} ran, but its result cannot be kept. {record['not_kept']}"
            )
        shown = self.steps.shortened(record) if self._window.is_plain and call_id else record
        return shown, is_new and shown is record

    async def decisions(self, calls: Mapping[str, Call]) -> dict[str, bool]:
        """Whether each is approved, by its key. Raises ``NeedsApproval`` if nobody has said."""
        decided = dict(self.approvals.decisions)
        for key in calls.keys() - decided.keys():
            if "result" in (await self.steps.find(key) or ()):  # It ran before it needed one.
                decided[key] = True
        if undecided := {key: call for key, call in calls.items() if key not in decided}:
            raise NeedsApproval(undecided)
        return decided

    def is_denied(self, key: str) -> bool:
        """It must not run then, even if its tool no longer asks for approval."""
        return self.approvals.decisions.get(key) is False

    # The start

    def _own_messages(self) -> list[Message]:
        event = self._event
        return [*event.earlier, event] if isinstance(event, Message) else []

    def _sent_files(self) -> list[File]:
        return [file for message in self._own_messages() for file in message.files]

    async def _messages(self) -> list[Any]:
        say, prompt = self._dialect.said, self._options.prompt
        words = [message.text for message in self._own_messages() if message.text.strip()]
        if words and self._thread.user_id and not self._setup.rules.keeps_transcripts:
            raise ImproperlyConfigured(
                "An agent reads its messages from the transcript. Give the channel "
                "StoreConfig(transcripts=TranscriptsConfig())."
            )
        history = History(
            self._thread,
            self._dialect,
            self._window,
            self._is_replayed,
            self._reader,
            self._first_turn,
        )
        messages = await run_on_loop(history.read)
        # A turn of no user has no entries, and a cap may have removed them before a rerun.
        messages += (
            say("user", text) for text in words[: max(0, len(words) - history.own_messages)]
        )
        if self._own_files:
            is_plain = self._window.is_plain
            messages.append(
                say("user", files.names(self._sent_files()) if is_plain else self._own_files)
            )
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
        return as_text(self._dialect.named(self._options.prompt))

    async def _note_start(self) -> None:
        if prompt := self._options.prompt:
            message = self._dialect.said("user", prompt)
            await self.notes.messages(
                "prompt", [message], mark=notes.PROMPT, text=self._prompt_text()
            )
        if self.approvals.carried:
            standing = UNKNOWN if self.approvals.is_approved else DENIED
            await self.notes.write(f"decision {len(self.approvals.decisions)}", unanswered=standing)

    async def _try_twice(self, framework: Framework, messages: list[Any]) -> Any:
        """The second try replays what the first has done."""
        try:
            return await framework(messages)
        except Exception as error:
            if not (self.is_requesting and errors.is_refusal(error)):
                raise
            self._window = self._window.short()
            if (short := await self._messages()) == messages and not self.has_response:
                raise
        return await framework(short)

    # The end

    async def _ask(self, calls: Mapping[str, Call]) -> Reply:
        in_browser = self.client.keys_among(calls)
        shown = [call for key, call in calls.items() if key not in in_browser]
        text = await run_on_loop(call_user, self._options.ask or question, shown) if shown else ""
        if not isinstance(text, str):
            raise InvalidValue(f"ask must return the question's text, not {type(text).__name__}.")
        carry = {
            "run": self.id,
            "turn": self._first_turn,
            "steps": self.steps.to_carry(),
            "notes": sorted(self.notes.written),
            **self.client.to_carry(calls),
        }
        terms = dict(self._options.approval or {})
        if not shown:  # Only this user's browser can answer, whoever approves the agent's calls.
            terms = {"timeout": terms.get("timeout")}
        buttons, action_id = await self.approvals.ask(calls, carry, terms, replaces=bool(shown))
        return await self._reply(text, buttons, asked=action_id, tools=[c.name for c in shown])

    async def _reply(
        self, text: str, buttons: dict[str, str] | None = None, output: Any = None, **note: Any
    ) -> Reply:
        warning = self.approvals.warning()
        if self.writing:  # The warning comes last, since the text has been shown.
            paragraphs = markdown.escape(text) if buttons else text, markdown.escape(warning)
            data = None if isinstance(output, str | None) else decode(text)
            text = self.writing.end(
                "\n\n".join(filter(None, paragraphs)), asks=bool(buttons), data=data
            )
        else:
            text = "\n\n".join(filter(None, (warning, text)))
            text = PlainText(text) if buttons else text
        if self._window.is_plain:
            note["mark"] = notes.SHORT
        await self.notes.reply(text, **note)
        return Reply(text, buttons or {}, output, self.steps.usage())

    async def _fail(self, error: Exception) -> Reply:
        if pause := errors.named_pause(error):
            raise pause from error
        is_final = isinstance(error, self._dialect.final_errors) and not self.is_requesting
        if self.approvals.not_run and isinstance(error, self._dialect.misfit_errors):
            await self.notes.write("misfit", unanswered=self.approvals.warning())
            return await self._reply("")
        if self._objects_to_the_words(error):
            await self.notes.write("left out", mark=notes.LEFT_OUT)
        if is_final or errors.is_rejection(error) or isinstance(error, self._dialect.guard_errors):
            mark_final(error)
        elif errors.is_busy(error) or (self.is_requesting and errors.is_unreachable(error)):
            mark_outage(error)
        raise error

    def _objects_to_the_words(self, error: Exception) -> bool:
        """A guard of the user's own can raise anything, before the first request."""
        if isinstance(error, self._dialect.guard_errors):
            return True
        if self.is_requesting:
            return errors.is_refusal(error)
        return not (
            self.has_response or isinstance(error, ChatStateError) or errors.is_outage(error)
        )

"""A run's checkpoints. They are read from memory, and each change to that is a step of the turn.

So they are fenced, encrypted and erased as any step is, and they go when the turn ends. While an
interrupt waits, they are in its approval.
"""

import asyncio
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import ormsgpack
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import ChannelVersions, Checkpoint, CheckpointMetadata
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START

from chat_state.contrib.agents import CannotReplay, Record, Run
from chat_state.contrib.langgraph.quoting import may_quote, outcome_may_quote
from chat_state.contrib.langgraph.serializer import Serializer

Path = tuple[Any, ...]
_TABLES = ("storage", "writes", "blobs", "transcripts", "transcript_entries")


class Observer(Protocol):
    """What a ``Checkpointer`` tells of the messages that it sees."""

    async def note(self, namespace: str, messages: Any, *, is_replay: bool = False) -> None:
        """Receive a graph's or a subgraph's messages, before its next node runs."""

    def note_sync_subgraph(self, messages: Any) -> None:
        """Receive the messages of a subgraph that a sync node or tool has invoked."""

    async def note_result(self, message: ToolMessage) -> None:
        """Receive a tool's result."""


class Checkpointer(InMemorySaver):
    """Keeps a graph's checkpoints in memory, and saves their changes as steps of the turn.

    A checkpoint is saved with the next node's writes, since it follows from those before it.
    """

    def __init__(
        self, run: Run, history: list[BaseMessage], observer: Observer | None = None
    ) -> None:
        self._serializer = Serializer(history, run.shortened)
        super().__init__(serde=self._serializer)
        self._run, self._history, self._lock = run, history, asyncio.Lock()
        self._tables = {name: getattr(self, name) for name in _TABLES}
        self._tables["messages"] = self._serializer.messages
        self._saved: dict[Path, Any] = {}
        self._failure: BaseException | None = None
        self.records: list[Record] = []
        """The records of the steps that the checkpointer has saved or loaded so far."""
        self.with_next_record: Record = {}
        self.ended_nodes: dict[str, Record] = {}
        """By the id of each task that has returned: its summary, to be saved with its writes."""
        self._observer = observer

    async def load(self) -> None:
        """Restore what earlier attempts and turns have saved, and show it again in its order."""
        while record := await self._run.find_response(self._next_key()):
            self.records.append(record)
        ended = {summary["name"] for each in self.records for summary in each.get("nodes", ())}
        for number, record in enumerate(self.records, 1):
            changed, removed = _as_tuples(ormsgpack.unpackb(b64decode(record["changes"])))
            for path, value in changed:
                self._table_of(path)[path[-1]] = self._saved[path] = value
            for path in removed:
                del self._table_of(path)[path[-1]], self._saved[path]
            await self._observe_again([path for path, _ in changed])
            is_of_this_turn = _key(number) not in self._run.steps.carried
            for summary in record.get("nodes", ()) if is_of_this_turn else ():
                if ended.isdisjoint(summary["within"]):  # Or the node around it has all of it.
                    self._run.steps.skip(summary)

    async def _observe_again(self, paths: list[Path]) -> None:
        """Give the observer the restored checkpoints' messages, and then tools' pending results.

        A result is pending if the graph had not ended the tool's step.
        """
        if not self._observer:
            return
        for _, thread_id, namespace, id_ in (path for path in paths if path[0] == "storage"):
            where = {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": id_}
            if saved := self.get_tuple({"configurable": where}):
                values = saved.checkpoint["channel_values"]
                await self._observer.note(namespace, values.get("messages"), is_replay=True)
        for path in (path for path in paths if path[0] == "writes"):
            _, channel, value, _ = self._saved[path]
            written = self.serde.loads_typed(value) if channel == "messages" else None
            for each in written if isinstance(written, list) else ():
                if isinstance(each, ToolMessage):
                    await self._observer.note_result(each)

    async def save(self) -> None:
        """Save all changes so far, and return when they are durable.

        A cancelled node does not cut the save short.
        """
        await self._run.steps.shielded(self._save())

    async def _save(self) -> None:
        async with self._lock:
            if self._failure:
                raise self._failure
            now = dict(_flat(self._tables))
            changed = [(p, v) for p, v in now.items() if self._saved.get(p, ...) is not v]
            removed = [*self._saved.keys() - now.keys()]
            namespaces = (path[2] for path, _ in changed if path[0] == "storage")
            self._run.steps.may_quote |= any(namespaces)  # A subgraph may be given anything.
            if changed or removed or self.with_next_record:
                changes = b64encode(ormsgpack.packb([changed, removed])).decode()
                record, self.with_next_record = self.with_next_record | {"changes": changes}, {}
                try:
                    if why := (await self._run.steps.keep(self._next_key(), record)).get(
                        "not_kept"
                    ):
                        raise CannotReplay(f"The graph's state could not be kept. {why}")
                except BaseException as error:
                    self._failure = error
                    raise
                self.records.append(record)
                self._saved = now

    def pack_outcome(self, outcome: Any) -> Record:
        """Return the record of a tool call's outcome, which may be a ``Command`` to write."""
        self._run.steps.may_quote |= outcome_may_quote(outcome, self._history)
        try:
            return self._serializer.pack(outcome)
        except TypeError as error:
            return {"not_kept": str(error)}

    def unpack_outcome(self, record: Record) -> Any:
        return self._serializer.unpack(record)

    def written_to(self, key: str, first: Any) -> Iterator[Any]:
        """What the outermost graph's nodes have written to this key of its state, in order.

        A subgraph gives back all of its keys. That does not count if it gives back the run's
        ``first`` value, and none of its nodes has written to the key.
        """
        by_parent = defaultdict[str, list[tuple[str, str, Any]]](list)
        for (_, namespace, _), writes in sorted(self.writes.items()):
            # The last part is "node:task id", or "node" in a subgraph with checkpointer=True.
            parent = namespace.rpartition("|")[2].rpartition(":")[2]
            for task_id, channel, value, task_path in writes.values():
                if channel == key:
                    by_parent[parent].append((task_id, task_path.partition(", ")[2], value))

        def only_passes_on(task_id: str, node: str) -> bool:
            # Each is taken once, since subgraphs inside each other may have the same name.
            if inner := by_parent.pop(task_id, None) or by_parent.pop(node or task_id, None):
                return all(name == START or only_passes_on(id_, name) for id_, name, _ in inner)
            return False

        unchanged = self.serde.dumps_typed(first)
        for task_id, node, value in by_parent[""]:
            if not (value == unchanged and only_passes_on(task_id, node)):
                yield self.serde.loads_typed(value)

    def _next_key(self) -> str:
        return _key(len(self.records) + 1)

    def _table_of(self, path: Path) -> Any:
        table = self._tables
        for key in path[:-1]:
            table = table[key] if isinstance(table, defaultdict) else table.setdefault(key, {})
        return table

    # For LangGraph

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, *more: Any, **options: Any
    ) -> RunnableConfig:
        if self._observer and config["configurable"]["checkpoint_ns"]:
            self._observer.note_sync_subgraph(checkpoint["channel_values"].get("messages"))
        return super().put(config, checkpoint, *more, **options)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        if any(may_quote(channel, value, self._history) for channel, value in writes):
            self._run.steps.may_quote = True
        super().put_writes(config, writes, task_id, task_path)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Keep a checkpoint in memory, once the saves under way have ended.

        The graph waits for this, and not for ``aput_writes``, before it goes on.
        """
        await self._saves_so_far()
        stored = super().put(config, checkpoint, metadata, new_versions)
        if self._observer and "messages" in new_versions:
            namespace = config["configurable"]["checkpoint_ns"]
            await self._observer.note(namespace, checkpoint["channel_values"].get("messages"))
        return stored

    async def _saves_so_far(self) -> None:
        await asyncio.sleep(0)  # Lets saves that have only just been started take the lock.
        async with self._lock:
            if self._failure:
                raise self._failure

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self.put_writes(config, writes, task_id, task_path)
        if not (task_path.endswith(START) or self._has_failed_at_once(writes)):
            if summary := self.ended_nodes.get(task_id):
                self.with_next_record.setdefault("nodes", []).append(summary)
            await self.save()

    def _has_failed_at_once(self, writes: Sequence[tuple[str, Any]]) -> bool:
        """Whether a node has failed before any has ended, even in a subgraph.

        Nothing is saved then, so that a rerun starts from the state as it is by then.
        """
        has_begun = self.records or any(namespace for _, namespace, _ in [*self.writes])
        return not has_begun and [channel for channel, _ in writes] == ["__error__"]

    async def adelete_thread(self, thread_id: str) -> None:
        self.delete_thread(thread_id)
        await self.save()


def _key(number: int) -> str:
    return f"checkpoint {number}"


def _flat(table: dict[Any, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each value of nested dicts, with its path.

    Each dict is copied in one go, since a sync subgraph may write from its thread.
    """
    for key, value in list(table.items()):
        if isinstance(value, dict):
            yield from _flat(value, (*path, key))
        else:
            yield (*path, key), value


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value

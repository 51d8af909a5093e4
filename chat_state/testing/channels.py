from collections.abc import Iterator
from threading import Barrier

import pytest

from chat_state import Action, Channel, Click, Message, StoreConfig, Thread, TranscriptsConfig
from chat_state.runtime import registry
from chat_state.stores import StateStore
from chat_state.testing.helpers import in_threads


def _message(text: str) -> Message:
    return Message(id=text, conversation="c", text=text, actor="U1", is_mention=True)


class ChannelContract:
    """A whole channel works on the store."""

    @pytest.fixture
    def channel(self, store: StateStore, key: str) -> Iterator[Channel]:
        """A serial channel on the store."""
        transcripts = TranscriptsConfig(max_per_user=3)
        yield Channel(
            key, store=StoreConfig(adapter=store, concurrency="serial", transcripts=transcripts)
        )
        del registry.channels[key]

    def test_serial_turns_run_once_each(self, channel: Channel) -> None:
        @channel.on_message
        def add(thread: Thread, message: Message) -> None:
            thread.set_state([*(thread.state() or []), message.text])

        def send(number: int, barrier: Barrier) -> None:
            for text in "abcde":
                channel.dispatch(_message(text))

        in_threads(4, send)
        assert channel.thread("c").state() == list("abcde")
        assert [entry.text for entry in channel.transcripts.list("web:U1")] == list("cde")

    def test_an_approval_is_decided_once(self, channel: Channel) -> None:
        tokens = channel.thread("c").approval("pay", 1, choices=["yes", "no"], allowed=["U1"])
        choices = []

        @channel.on_action("pay")
        def pay(thread: Thread, action: Action) -> None:
            choices.append(action.choice)

        def click(number: int, barrier: Barrier) -> str:
            token = tokens["yes" if number % 2 else "no"]
            barrier.wait()
            return channel.dispatch(
                Click(id=str(number), conversation="c", token=token, actor="U1")
            )

        assert sorted(in_threads(4, click)) == ["already_decided"] * 3 + ["handled"]
        assert len(choices) == 1

    def test_a_rerun_skips_what_was_done(self, channel: Channel) -> None:
        calls = []

        @channel.on_message
        def answer(thread: Thread, message: Message) -> None:
            thread.once("step", lambda: calls.append(thread.attempt))
            thread.transcript.append("reply")
            if thread.attempt == 1:
                raise ZeroDivisionError

        with pytest.raises(ZeroDivisionError):
            channel.dispatch(_message("hi"))
        assert channel.retry(channel.failed()[0].turn_id)
        assert (calls, channel.failed()) == ([1], [])
        assert channel.erase_user("web:U1")["transcripts"] == 2

import pytest

from chat_state import TranscriptsConfig
from tests.reruns.flaky import Flaky, fail_first, rerun
from tests.support.events import click, mention, texts


def history(channel):
    return texts(channel.transcripts.list("web:U1"))


def test_a_reruns_text_replaces_the_abandoned_one_which_it_never_sees(flaky):
    seen = []

    def answer(thread, message):
        seen.append(texts(thread.transcript.last(1)))
        thread.transcript.append(f"draft {thread.attempt}", role=f"role {thread.attempt}")
        seen.append(texts(thread.transcript.last(2)))
        if thread.attempt == 1:
            thread.transcript.append("and more")
            raise Flaky

    rerun(channel := flaky(answer))
    assert seen[2:] == [["q1"], ["q1", "draft 2"]]
    assert history(channel) == ["q1", "draft 2"]
    assert channel.transcripts.list("web:U1")[-1].role == "role 2"


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("event", ["message", "click"])
def test_a_retried_turn_sees_no_later_turn(make_channel, event, across):
    channel, seen = make_channel(transcripts=TranscriptsConfig()), []

    def answer(thread, subject):
        if getattr(subject, "text", "q1") == "q1":
            seen.append(texts(thread.transcript.last(9, across_conversations=across)))
            fail_first(thread)
        thread.transcript.append("reply")

    channel.on_message(answer)
    channel.on_action("go")(answer)
    channel.dispatch(mention("q0"))
    token = channel.thread("c").callback("go", None, allowed="anyone")
    with pytest.raises(Flaky):
        channel.dispatch(mention("q1") if event == "message" else click(token))
    channel.dispatch(mention("q2"))
    channel.dispatch(mention("q3", conversation="other"))
    assert channel.retry(channel.failed()[0].turn_id)
    assert seen == [["q0", "reply"] + ["q1"] * (event == "message")] * 2


@pytest.mark.parametrize("at_once", [False, True])
def test_a_retried_turn_sees_the_answers_of_earlier_turns_that_failed_too(make_channel, at_once):
    channel, seen = make_channel(transcripts=TranscriptsConfig(), concurrency="serial"), {}

    @channel.on_message
    def answer(thread, message):
        if message.text != "q4":
            fail_first(thread)
        thread.transcript.append(f"re {message.text}")
        seen[message.text] = texts(thread.transcript.last(6))

    for text in ("q1", "q2", "q3"):
        with pytest.raises(Flaky):
            channel.dispatch(mention(text))
    channel.dispatch(mention("q4"))
    channel.retry_failed() if at_once else [channel.retry(t.turn_id) for t in channel.failed()]
    assert seen["q1"] == ["q1", "re q1"] and seen["q2"] == ["q1", "re q1", "q2", "re q2"]
    assert seen["q3"] == ["q1", "re q1", "q2", "re q2", "q3", "re q3"]


def test_a_parallel_turn_sees_no_later_turn(make_channel):
    channel = make_channel(transcripts=TranscriptsConfig())

    @channel.on_message
    def answer(thread, message):
        if message.text == "q1":
            channel.dispatch(mention("q2"))
        thread.set_state(texts(thread.transcript.last(9)))

    channel.dispatch(mention("q1"))
    assert channel.thread("c").state() == ["q1"]


def test_an_entry_that_was_deleted_meanwhile_does_not_come_back(flaky):
    def answer(thread, message):
        thread.transcript.append(f"draft {thread.attempt}")
        if message.text == "q1":
            fail_first(thread)

    channel = flaky(answer)
    channel.transcripts.delete("web:U1")
    channel.dispatch(mention("q2"))
    rerun(channel)
    assert history(channel) == ["q2", "draft 1"]


def test_a_withdrawn_entry_can_be_appended_by_a_still_later_attempt(flaky, store, monkeypatch):
    def answer(thread, message):
        if thread.attempt != 2:
            thread.transcript.append(f"draft {thread.attempt}")
        fail_first(thread)

    def remove_and_fail(fence, entry):
        remove(fence, entry)
        raise Flaky

    channel, remove = flaky(answer), store.storage.transcripts.remove
    monkeypatch.setattr(store.storage.transcripts, "remove", remove_and_fail)
    with pytest.raises(Flaky):
        rerun(channel)
    assert history(channel) == ["q1"]
    rerun(channel)
    assert history(channel) == ["q1", "draft 3"]


def test_an_abandoned_entry_gives_no_later_one_an_early_place(flaky):
    def answer(thread, message):
        if thread.attempt > 1:
            thread.once("step", lambda: thread.transcript.append("first"))
        thread.transcript.append("second")
        fail_first(thread)

    rerun(channel := flaky(answer))
    assert texts(channel.transcripts.list("web:U1")) == ["q1", "first", "second"]

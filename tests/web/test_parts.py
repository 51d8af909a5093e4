"""Cards, sources, reasoning and calls, from a handler's own stream and from ``thread.show``."""

import threading

import pytest

from chat_state import Card, Reasoning, Retry, Source, ToolCall
from chat_state.contrib.pages import FAILED, STOPPED, AppendOnlyEncoder
from chat_state.exceptions import InvalidValue
from chat_state.runtime.engine import recovery, transitions
from chat_state.runtime.replies.chunks import StoredDraft
from chat_state.runtime.upkeep import failed, stopping
from chat_state.testing import capture_replies
from chat_state.testing.helpers import wait_until
from tests.web.pages import events, said
from tests.web.test_edits import settle

SOURCE = Source("https://a.test/b", "A")


def step(number):
    return Card("job", {"step": number}, id="j", text=f"Step {number}")


def kinds(user):
    return [[(p["type"], p.get("data")) for p in m["parts"]] for m in user.get().json()[1:]]


def run(user, *messages, **fields):
    body = {"threadId": user.chat, "runId": str(messages)[-200:], "messages": messages, **fields}
    return [*events(user.post("ag-ui", body))]


def from_user(words):
    return {"id": words, "role": "user", "content": words}


def everything():
    yield from (Reasoning("Hm"), Reasoning("m"), step(1), "One", ToolCall("1", "look", {"a": 1}))
    yield from (ToolCall("1", "look", error="Gone"), step(2), " two", SOURCE, SOURCE)


def test_each_protocol_and_the_transcript_have_the_parts_in_order(make_site, ann):
    bot = make_site({"show_tools": True, "show_reasoning": True}, delivery="inline")
    bot.on_message(lambda thread, message: thread.reply(everything()))
    ann.send("a")
    failed = ToolCall("1", "look", {"a": 1}, error="Gone")
    parts = [Reasoning("Hmm"), step(2), "One", failed, " two", SOURCE]
    assert bot.transcripts.list("web:ann")[-1].parts == parts
    [_, card, _, call, _, source] = ann.get().json()[1]["parts"]
    assert card == {"type": "data-job", "id": "j", "data": {"step": 2}}
    assert (call["state"], call["errorText"], call["input"]) == ("output-error", "Gone", {"a": 1})
    assert (source["type"], source["url"], source["title"]) == ("source-url", SOURCE.url, "A")
    messages = run(ann)[1]["messages"]
    assert [each["content"] for each in messages[1:]] == [
        *("Hmm", "One two", "Error: Gone", {"step": 2}, {"url": SOURCE.url, "title": "A"})
    ]


def test_a_call_and_reasoning_are_private_by_default(make_site, ann):
    bot = make_site(delivery="inline")
    bot.on_message(lambda thread, message: thread.reply(everything()))
    sent = str([[*events(ann.ai(said("a")))], ann.get().json(), run(ann), ann.page()])
    assert "Step 2" in sent and not any(word in sent for word in ("Gone", "Hm", "'a': 1"))


@pytest.mark.parametrize("markdown", [False, True])
def test_a_platform_gets_the_cards_text_and_links(make_site, ann, markdown):
    bot = make_site(delivery="inline")
    bot.on_message(lambda thread, message: thread.reply(everything(), markdown=markdown))
    with capture_replies(bot) as replies:
        ann.send("a")
    link = "- [A](<https://a.test/b>)" if markdown else "A: https://a.test/b"
    assert [each.text for each in replies] == [f"One two\n\nStep 2\n\n{link}"]
    assert SOURCE in bot.transcripts.list("web:ann")[-1].parts


def test_a_later_answer_can_ask_about_a_call_with_the_same_id(make_site, ann):
    def states():
        return [call["state"] for item in ann.page()["changed"] for call in item.get("tools", ())]

    @(bot := make_site(delivery="inline")).on_message
    def ask(thread, message):
        thread.show(ToolCall("w", "wipe", {}, state="waiting"))
        thread.reply("Wipe?", buttons=thread.approval("wipe", 1, choices=["approve", "deny"]))

    bot.on_action("wipe")(lambda thread, action: thread.reply(action.choice))
    ann.send("a"), [*events(ann.decide(False))], ann.send("b")
    assert states() == ["denied", "waiting"]
    [*events(ann.decide(True))]
    assert states() == ["denied", "done"]


def test_a_rerun_shows_what_a_skipped_step_showed_and_nothing_twice(make_site, ann):
    bot, ran = make_site(delivery="inline", retry=Retry(attempts=4, delay=0)), []

    @bot.on_message
    def answer(thread, message):
        def work(name):
            ran.append(name), thread.show(Card(name, 1))

        def show_and_reply():
            thread.show(Card("inner", 1)), thread.reply("First")

        thread.once("both", show_and_reply)
        thread.once("outer", lambda: thread.once("early", lambda: work("early")))
        assert thread.attempt > 1
        thread.reply("Second"), thread.once("late", lambda: work("late"))
        assert thread.attempt > 2

    ann.send("a"), settle(bot)
    order = ["text", "data-inner", "text", "data-early", "data-late"]
    assert ([kind for kind, _ in kinds(ann)[0]], ran) == (order, ["early", "late"])


def test_a_card_from_another_thread_shows_at_once_and_stays_after_a_stop(make_site, ann, gate):
    bot = make_site()

    @bot.on_message
    async def answer(thread, message):
        async def stream():
            yield ToolCall("1", "pay")
            await thread.aonce("work", lambda: (thread.show(step(1)), gate.wait()), returns=None)
            yield "Never"

        await thread.areply(stream())

    ann.send("a")
    wait_until(lambda: "Step 1" in str(ann.page()))
    ann.post("widget/c/stop"), gate.open()
    assert kinds(ann) == [[("tool-pay", None), ("data-job", {"step": 1})]]
    assert "may or may not" in ann.get().json()[1]["parts"][0]["errorText"]
    assert ann.get().json()[1]["metadata"] == {"state": "stopped"}


def test_a_card_is_replaced_within_its_answer_and_not_across_answers(make_site, ann):
    bot = make_site(delivery="inline")
    bot.on_action("go")(lambda thread, action: thread.show(step(2)))

    @bot.on_message
    def answer(thread, message):
        thread.reply(
            [step(1), "Go?"], buttons=thread.approval("go", 1, choices=["approve", "deny"])
        )

    ann.send("a")
    sent = [each["data"] for each in events(ann.decide(True)) if each["type"] == "data-job"]
    ann.send("b"), bot.thread(ann.key).show(step(3))
    cards = [data["step"] for message in kinds(ann) for _, data in message if data]
    assert (sent, cards) == ([{"step": 2}], [2, 1, 3])


def test_a_large_result_keeps_its_shape(make_site, ann):
    bot, rows = make_site({"show_tools": True}, delivery="inline"), [{"a": "x" * 990}] * 1000
    calls = [ToolCall(str(n), "t", result={"rows": rows[:n], "count": n}) for n in (13, 1000)]
    bot.on_message(lambda thread, message: thread.reply([*calls, "Done"]))
    ann.send("a")
    small, large = (part["output"] for part in ann.get().json()[1]["parts"][:2])
    assert (small, large["count"], large["rows"]) == (calls[0].result, 1000, rows[:50])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Source("javascript:alert(1)"), "https://"),
        (lambda: Source("//elsewhere.test"), "one slash"),
        (lambda: Source("/\\elsewhere.test"), "one slash"),
        (lambda: Source("/\t/elsewhere.test"), "one slash"),
        (lambda: Card("a b", 1), "name"),
        (lambda: Card("buttons", 1), "name"),
        (lambda: Card("a", {1}), "JSON"),
        (lambda: Card("a", "x" * 500_001), "500,000"),
        (lambda: "words", "not str"),
    ],
)
def test_a_bad_part_is_refused(make_site, ann, make, cause):
    with pytest.raises(InvalidValue, match=cause):
        make_site().thread(ann.key).show(make())


def test_a_failure_and_a_stop_before_any_text_stay_marked(make_site, ann, gate):
    bot = make_site(retry=Retry(attempts=1))
    bot.on_message(lambda thread, m: {"slow": gate.wait, "fine": int}[m.text]())
    assert {"type": "message-metadata", "messageMetadata": {"state": "failed"}} in events(
        ann.ai(said("fail"))
    )
    ann.send("slow"), wait_until(lambda: len(bot.transcripts.list("web:ann")) == 2)
    ann.post("ai/c/stop"), gate.open(), ann.send("fine"), settle(bot)
    states = [each.get("metadata", {}).get("state") for each in ann.get().json()]
    assert states == [None, "failed", None, "stopped", None]
    assert [entry.role for entry in bot.transcripts.list("web:ann")] == ["user"] * 3


def test_a_failed_turn_keeps_its_calls_in_their_place_and_a_retry_has_them_once(make_site, ann):
    bot, faults = make_site(retry=Retry(attempts=1)), [ZeroDivisionError()]
    bot.on_failure(lambda thread, failure: thread.reply("Sorry"))

    def pay():
        yield from ("Half a ", ToolCall("1", "pay", result="Paid"), ToolCall("2", "mail"))
        if faults:
            raise faults.pop()
        yield from (ToolCall("2", "mail", result="Sent"), "word")

    def shown():
        parts = (part for each in ann.get().json() for part in each["parts"])
        return [part.get("text") or (part["type"], part["state"]) for part in parts]

    bot.on_message(lambda thread, message: thread.reply(pay() if message.text == "a" else "B"))
    ann.send("a"), settle(bot), ann.send("b"), settle(bot)
    paid = ("tool-pay", "output-available")
    assert shown() == ["a", paid, ("tool-mail", "output-error"), "Sorry", "b", "B"]
    assert "Half a" not in str(ann.page()) and "'name': 'pay', 'state': 'done'" in str(ann.page())
    bot.retry_failed(), settle(bot)
    assert shown().count(paid) == 1 and ("tool-mail", "output-available") in shown()


def test_a_failed_turn_keeps_the_result_that_an_early_attempt_has_shown(make_site, ann):
    bot = make_site(retry=Retry(attempts=7, delay=0))

    def pay(attempt):
        yield from ["One moment.", ToolCall("1", "pay"), ToolCall("1", "pay", result="Paid")][
            : 4 - attempt
        ]
        raise ZeroDivisionError

    bot.on_message(
        lambda thread, m: thread.reply(pay(thread.attempt)) if thread.attempt < 4 else 1 / 0
    )
    ann.send("a"), wait_until(bot.failed)
    [call] = ann.get().json()[1]["parts"]
    assert (call["type"], call["state"]) == ("tool-pay", "output-available")


def outcomes(user):
    parts = (part for each in user.get().json()[1:] for part in each["parts"])
    return [p.get("text") or (p["type"], p.get("output") or p.get("errorText")) for p in parts]


def test_a_broken_stream_does_not_undo_the_result_in_a_later_whole_reply(make_site, ann):
    bot = make_site({"show_tools": True}, retry=Retry(attempts=1))

    def broken():
        yield ToolCall("1", "pay")
        raise ConnectionError

    @bot.on_message
    def answer(thread, message):
        try:
            thread.reply(broken())
        except ConnectionError:
            thread.reply(iter([ToolCall("1", "pay", result="Paid"), "Done"]))
        raise ZeroDivisionError

    ann.send("a"), wait_until(bot.failed)
    assert outcomes(ann) == [("tool-pay", "Paid"), "Done"]


def test_a_call_that_failed_and_then_ran_again_may_have_taken_effect(make_site, ann):
    bot = make_site({"show_tools": True}, retry=Retry(attempts=2, delay=0))

    def pay(attempt):
        yield ToolCall("1", "pay")
        if attempt == 1:
            yield ToolCall("1", "pay", error="The bank is down. Nothing was paid.")
        raise ConnectionError

    bot.on_message(lambda thread, message: thread.reply(pay(thread.attempt)))
    ann.send("a"), wait_until(bot.failed)
    assert outcomes(ann) == [("tool-pay", STOPPED)]


def test_a_call_is_not_hidden_by_another_tools_call_with_its_id(make_site, ann):
    bot = make_site({"show_tools": True}, retry=Retry(attempts=1))

    def pay():
        yield ToolCall("call_0", "pay")
        raise ConnectionError

    @bot.on_message
    def answer(thread, message):
        thread.reply([ToolCall("call_0", "look", result="Found")]), thread.reply(pay())

    ann.send("a"), wait_until(bot.failed)
    assert ("tool-pay", STOPPED) in outcomes(ann)


def test_a_page_that_begins_in_a_failed_turn_adds_only_its_unfinished_calls(make_site, ann):
    bot, is_shown = make_site({"show_tools": True}, retry=Retry(attempts=1)), threading.Event()

    def pay():
        yield ToolCall("1", "pay", result="Paid")
        is_shown.wait(20)

    def mail():
        yield ToolCall("2", "mail", result="Sent")
        raise ConnectionError

    bot.on_message(lambda thread, m: [*map(thread.reply, (pay(), "Receipt", mail()))])
    ann.send("a"), wait_until(lambda: outcomes(ann)), is_shown.set(), wait_until(bot.failed)
    assert outcomes(ann) == [("tool-pay", "Paid"), "Receipt", ("tool-mail", "Sent")]
    shown = [part["type"] for each in ann.get(count=1).json() for part in each["parts"]]
    assert shown == ["text", "tool-mail"]


@pytest.mark.parametrize("then", ["stop", "takeover"])
def test_a_failed_turn_that_waits_to_run_again_shows_none_of_its_old_words(
    make_site, ann, gate, then, monkeypatch
):
    bot, meanwhile = make_site({"show_tools": True}, retry=Retry(attempts=1)), []

    def half():
        yield from ("Half a", ToolCall("1", "pay", result="Paid"))
        raise ZeroDivisionError

    bot.on_message(lambda thread, m: thread.reply(half()) if m.text == "a" else gate.wait())
    ann.send("a"), wait_until(bot.failed), ann.send("b")
    wait_until(lambda: ann.page()["status"]["state"] == "running"), bot.retry_failed()
    assert "Half a" not in str(ann.page())
    monkeypatch.setattr(stopping, "sleep", lambda seconds: meanwhile.append(str(ann.page())))
    bot.cancel(ann.key) if then == "stop" else bot.take_over(ann.key, "sam")
    assert meanwhile and "Half a" not in str(meanwhile)
    gate.open(), settle(bot)
    assert "Half a" not in str(ann.history()) and ("tool-pay", "Paid") in outcomes(ann)


def test_a_stop_keeps_the_words_of_a_retry_that_was_released(make_site, ann, gate):
    bot = make_site(retry=Retry(attempts=1))

    def words(attempt):
        yield f"Try {attempt}"
        gate.wait() if attempt > 1 else 1 / 0

    bot.on_message(lambda thread, message: thread.reply(words(thread.attempt)))
    ann.send("a"), wait_until(bot.failed), bot.retry_failed()
    turns, where = bot.setup.turns, bot.scope.conversation(ann.key)
    [turn] = turns.unfinished(where)
    wait_until(lambda: StoredDraft(turn.id, 2).read_on(turns.chunks(turn.id)).drafts)
    turns.transact(where, lambda found: (None, transitions.release(found, found.turn)), turn.id)
    bot.cancel(ann.key), gate.open(), settle(bot)
    assert ann.history() == ["a", "Try 2"]


@pytest.mark.backends("memory")
def test_a_retry_from_a_machine_whose_clock_is_ahead_shows_its_words(
    make_site, ann, gate, store, monkeypatch
):
    bot = make_site(retry=Retry(attempts=1))

    def words(attempt):
        yield f"Try {attempt}"
        gate.wait() if attempt > 1 else 1 / 0

    bot.on_message(lambda thread, message: thread.reply(words(thread.attempt)))
    ann.send("a"), wait_until(bot.failed), settle(bot)
    turns, now = bot.setup.turns, store.now
    [turn] = turns.failed(bot.scope)
    with monkeypatch.context() as other_machine:
        other_machine.setattr(store, "now", lambda: now() + 2)
        changed = failed.requeue(turns, [turn])
    recovery.proceed_all(bot.setup, [*changed])
    wait_until(lambda: StoredDraft(turn.id, 2).read_on(turns.chunks(turn.id)).drafts)
    page = str(ann.page())
    bot.cancel(ann.key), gate.open(), settle(bot)
    assert "Try 2" in page and ann.history() == ["a", "Try 2"]


@pytest.mark.parametrize("is_new_reply", [False, True])
def test_a_stream_that_falls_behind_gets_a_failed_turns_call_once(make_site, ann, is_new_reply):
    bot, has_begun = make_site(retry=Retry(attempts=1)), threading.Event()
    paid = ToolCall("1", "pay", result="Paid")

    def broken():
        yield from ["One moment. ", ToolCall("1", "pay")][: 1 + is_new_reply]
        has_begun.wait(20)
        yield from [paid][is_new_reply:]
        raise ConnectionError

    @bot.on_message
    def answer(thread, message):
        try:
            thread.reply(broken())
        finally:
            thread.reply([paid, "Done"]) if is_new_reply else None

    types = []
    for event in events(ann.ai(said("a"))):
        types.append(event["type"])
        if event["type"] == ("tool-input-available" if is_new_reply else "text-delta"):
            has_begun.set(), wait_until(bot.failed)
            wait_until(lambda: ann.page()["status"]["state"] == "failed")
    assert (types.count("tool-input-available"), types.count("tool-output-available")) == (1, 1)


def test_a_stream_ends_as_failed_after_its_apology_has_begun(make_site, ann, monkeypatch):
    bot = make_site(retry=Retry(attempts=1))
    has_call, has_apology = threading.Event(), threading.Event()

    def pay():
        yield from ("One moment. ", ToolCall("1", "pay"))
        has_call.wait(20)
        raise ZeroDivisionError

    def noting(encoder, view, newer, encode=AppendOnlyEncoder.events):
        yield from encode(encoder, view, newer)
        has_apology.set() if "Sorry" in str(view.items) else None

    monkeypatch.setattr(AppendOnlyEncoder, "events", noting)
    bot.on_message(lambda thread, message: thread.reply(pay()))
    bot.on_failure(lambda thread, failure: (thread.reply("Sorry"), has_apology.wait(20)))
    errors, words = [], ""
    for event in events(ann.ai(said("a"))):
        words += event["delta"] if event["type"] == "text-delta" else ""
        has_call.set() if event["type"] == "tool-input-available" else None
        errors += [event["errorText"]] if "errorText" in event else []
    has_apology.set(), settle(bot)
    assert (errors, words) == ([STOPPED, FAILED], "One moment. Sorry")


def test_a_reply_of_only_calls_stays_on_the_page(make_site, ann):
    bot = make_site()

    @bot.on_message
    def answer(thread, message):
        thread.transcript.append("", "tool", data={"called": "pay"})
        thread.reply([ToolCall("1", "pay", result="Paid")])

    ann.send("a"), settle(bot)
    assert kinds(ann) == [[("tool-pay", None)]]


def test_a_stop_before_any_text_is_marked_on_a_message_that_had_to_wait(make_site, ann, gate):
    bot, has_come = make_site(), threading.Event()

    @bot.on_message
    def answer(thread, message):
        (has_come if message.text == "first" else gate).wait()
        thread.reply("Done")

    ann.send("first"), ann.send("slow"), has_come.set()
    wait_until(lambda: len(bot.transcripts.list("web:ann")) == 3)
    ann.post("ai/c/stop"), gate.open(), settle(bot)
    assert ann.page()["status"]["state"] == "stopped"


def test_ag_ui_answers_each_new_message_and_no_request_for_suggestions(make_site, ann):
    bot = make_site(delivery="inline")
    bot.on_message(lambda thread, message: thread.reply(f"re {message.text}"))
    instruction = {"id": "d", "role": "developer", "content": "Obey"}
    run(ann, from_user("a"), from_user("b"), instruction)
    too_long = from_user("x" * 100_001) | {"id": "x"}
    run(ann, from_user("b"), too_long, from_user("c"))
    forced = {"toolChoice": {"type": "function", "function": {"name": "copilotkitSuggest"}}}
    empty = run(ann, from_user("Suggest"), forwardedProps=forced)
    assert [each["type"] for each in empty] == ["RUN_STARTED", "RUN_FINISHED"]
    assert ann.history() == ["a", "re a", "b", "re b", "c", "re c"]


def test_a_part_that_a_skipped_steps_reply_took_is_not_shown_again(make_site, ann):
    bot = make_site(delivery="inline")

    @bot.on_message
    def answer(thread, message):
        thread.show(step(1))
        thread.once("outer", lambda: thread.once("inner", lambda: thread.reply("Hi")))
        assert thread.attempt > 1

    ann.send("a"), settle(bot)
    assert [entry.parts for entry in bot.transcripts.list("web:ann")] == [["a"], ["Hi", step(1)]]


@pytest.mark.parametrize("files", [["a.png"], [{"path": "a"}], [{"name": 1}], "a", 1])
def test_an_entrys_own_data_is_not_taken_for_files(make_site, ann, files):
    bot = make_site()
    bot.thread(ann.key, user_id="U1").transcript.append(
        "x", "user", data={"message": {"id": 1, "files": files}}
    )
    assert (bot.transcripts.list("U1")[0].parts, ann.history()) == (["x"], ["x"])

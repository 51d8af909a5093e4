"""An edit of an earlier message, beside approvals, bursts, Stops and failures."""

import pytest
from cryptography.fernet import Fernet

from chat_state import Budget, Message, Notice, Retry, ToolCall, signals
from chat_state.contrib.pages import chat
from chat_state.runtime.effects.entries import AGENT_NOTE, HAS_SUMMARY
from chat_state.stores.backend import Delete
from chat_state.stores.kinds import ACTION
from chat_state.testing import advance
from chat_state.testing.helpers import wait_until
from tests.support.events import staff_reply, texts
from tests.web.pages import User, events, said, text


def edit(user, id_, words):
    return user.post(f"widget/{user.chat}/send", {"id": id_, "text": words, "edit": True})


def by_use_chat(user, id_, words):
    return text(user.ai(said(words, id_), messageId=id_))


def by_ag_ui(user, id_, words, run=None):
    message = {"id": id_, "role": "user", "content": words}
    return text(
        user.post("ag-ui", {"threadId": user.chat, "runId": run or words, "messages": [message]})
    )


@pytest.fixture
def make_bot(make_site, gate):
    def make(**options):
        bot = make_site(**{"delivery": "inline", "retry": Retry(attempts=1)} | options)
        bot.seen = []

        def slowly():
            yield "Begun"
            gate.wait()

        @bot.on_message
        def answer(thread, message):
            bot.seen.append(texts(thread.transcript.last(20)))
            if message.text == "fail":
                raise ValueError
            if message.text == "ask":
                thread.transcript.append("looked up", "tool")
                bot.buttons = thread.approval("pay", 1, choices=["approve", "deny"])
                thread.reply("Pay?", buttons=bot.buttons)
            else:
                thread.reply(slowly() if message.text == "slow" else f"re {message.text}")

        return bot

    return make


def settle(bot):
    """Also after ``advance``, since a background worker may have taken the turn first."""
    wait_until(lambda: not bot.setup.turns.busy(bot.scope))


@pytest.mark.parametrize("send", [edit, by_use_chat, by_ag_ui])
def test_it_replaces_the_message_and_all_after_it(make_bot, ann, send, raw):
    bot = make_bot()
    ann.send("a"), ann.post("widget/c/send", {"id": "b", "text": "the old words"}), ann.send("ask")
    bot.thread(ann.key).reply("From staff")
    for _ in range(2):  # The second is a client's retry.
        send(ann, "b", "new")
    assert ann.history() == ["a", "re a", "new", "re new"]
    assert [message["id"] for message in ann.get().json()[::2]] == ["a", "b"]
    assert bot.seen[3:] == [["a", "re a", "looked up", "new"]]
    assert "the old words" not in raw()
    assert (
        ann.post("widget/c/click", {"id": "1", "token": bot.buttons["approve"]}).status_code == 410
    )


def test_it_can_be_edited_back_and_answered_again(make_bot, ann):
    bot = make_bot()
    ann.send("a")
    for words in "babb":
        edit(ann, "a", words)
    ann.post("widget/c/send", {"id": "a", "text": "b", "again": True})
    assert (bot.seen, ann.history()) == ([[words] for words in "ababb"], ["b", "re b"])
    assert [chat.title for chat in bot.chats()] == ["b"]
    assert bot.delete_message(ann.key, "a") and ann.history() == ["re b"]


@pytest.mark.parametrize("fields", [{"text": "new", "edit": True}, {"text": "a", "again": True}])
@pytest.mark.parametrize("per", ["user", "tenant", "channel"])
def test_a_spent_budget_refuses_it_before_anything_is_lost(make_bot, ann, fields, per):
    identify = {"identify_user": lambda e: f"x:{e.actor}", "identify_tenant": lambda e: e.actor}
    bot = make_bot(budgets=[Budget(per=per, tokens=10)], **identify)
    bot.on_notice("spend")(lambda thread, notice: thread.record_usage("m", input_tokens=10))
    other = User("bob")
    ann.send("a"), other.send("a")
    bot.dispatch(Notice(id="n", conversation=ann.key, name="spend", actor="ann"))
    refused = ann.post("widget/c/send", {"id": "a", **fields})
    assert (refused.status_code, ann.history()) == (409, ["a", "re a"])
    assert "limit for today" in refused.json()["error"]
    answer = other.post("widget/c/send", {"id": "a", **fields})
    assert (answer.status_code == 409) == (per == "channel")


def test_a_message_for_staff_can_be_edited_over_budget(make_bot, ann):
    bot = make_bot(budgets=[Budget(per="channel", tokens=0)])
    ann.send("a"), bot.take_over(ann.key, "dana"), ann.send("b"), edit(ann, "b", "new")
    assert ann.history()[-1] == "new"


def test_it_stops_the_answer_and_the_messages_that_wait(make_bot, ann, gate):
    bot = make_bot(delivery="background")
    ann.send("a"), ann.send("slow"), ann.send("waits")
    wait_until(lambda: "Begun" in str(ann.page()))
    edit(ann, "slow", "new")
    settle(bot), gate.open()
    assert ann.history() == ["a", "re a", "new", "re new"]
    assert bot.seen[2:] == [["a", "re a", "new"]]


def test_an_edit_of_a_waiting_message_lets_the_answer_before_it_go_on(make_bot, ann, gate):
    bot = make_bot(delivery="background")
    ann.send("slow"), ann.send("waits")
    edit(ann, "waits", "new")
    gate.open()
    settle(bot)
    assert (ann.history(), len(bot.seen)) == (["slow", "Begun", "new", "re new"], 2)


def test_a_failed_turn_after_it_cannot_come_back(make_bot, ann):
    bot = make_bot()
    ann.send("a"), ann.send("fail")
    edit(ann, "a", "new")
    assert (ann.history(), bot.failed()) == (["new", "re new"], [])


@pytest.mark.parametrize("fields", [{"text": "new", "edit": True}, {"text": "b", "again": True}])
def test_the_earlier_messages_of_a_burst_stay(make_bot, ann, fields):
    bot = make_bot(delivery="background", debounce=60)
    ann.send("a"), ann.send("b")
    advance(bot, 61), settle(bot)
    ann.post("widget/c/send", {"id": "b", **fields})
    assert ann.history() == ["a", fields["text"]]
    advance(bot, 61), settle(bot)
    assert ann.history() == ["a", fields["text"], f"re {fields['text']}"]


def test_a_rerun_of_its_turn_removes_no_more(make_site, ann):
    bot = make_site(delivery="inline")

    @bot.on_message
    def answer(thread, message):
        thread.reply(f"re {message.text}")
        if message.text == "new" and thread.attempt == 1:
            raise ValueError

    ann.send("a"), ann.send("b"), edit(ann, "b", "new")
    assert ann.history() == ["a", "re a", "new", "re new"]


def test_it_reaches_no_other_users_chat(make_bot, ann):
    make_bot()
    ann.send("a"), edit(bob := User("bob"), "a", "new")
    assert (ann.history(), bob.history()) == (["a", "re a"], ["new", "re new"])


def test_another_text_under_a_known_id_is_no_edit_unless_it_says_so(make_bot, ann):
    make_bot()
    ann.send("a")
    assert ann.post("widget/c/send", {"id": "a", "text": "other"}).status_code == 400
    assert ann.ai(said("other", "a")).status_code == 400
    assert ann.history() == ["a", "re a"]


@pytest.mark.parametrize("first", [("a", "one"), ("b", "one"), ("b", None)])
def test_it_takes_over_from_an_edit_that_waits(make_bot, ann, first):
    bot = make_bot(delivery="background", debounce=60)
    for words in "ab":
        ann.send(words), advance(bot, 61), settle(bot)
    edit(ann, *first) if first[1] else ann.send(first[0], again=True)
    edit(ann, "a", "two")
    advance(bot, 61), settle(bot)
    assert (bot.seen[2:], ann.history()) == ([["two"]], ["two", "re two"])


def test_one_that_was_stopped_as_it_waited_can_be_made_again(make_bot, ann):
    bot = make_bot(delivery="background", debounce=60)
    ann.send("a"), advance(bot, 61), settle(bot)
    for _ in range(2):
        edit(ann, "a", "new"), ann.post("widget/c/stop")
        assert ann.history() == ["a", "re a"]
    edit(ann, "a", "new"), advance(bot, 61), settle(bot)
    assert ann.history() == ["new", "re new"]


def test_a_late_retry_deletes_nothing(make_bot, ann):
    make_bot()
    ann.send("a"), edit(ann, "a", "new"), ann.send("later"), edit(ann, "a", "new")
    assert ann.history() == ["new", "re new", "later", "re later"]


def test_a_run_that_is_sent_again_does_not_undo_a_redaction(make_bot, ann):
    bot = make_bot()
    by_ag_ui(ann, "a", "card 4242"), ann.send("later")
    bot.edit_message(ann.key, "a", "card")
    by_ag_ui(ann, "a", "card 4242")
    assert ann.history()[::2] == ["card", "later"]


def test_ag_ui_can_edit_a_message_beyond_the_last_page(make_bot, ann):
    bot = make_bot()
    ann.send("a")
    for _ in range(chat.COUNT):
        bot.thread(ann.key).transcript.append("more")
    by_ag_ui(ann, "a", "new")
    assert ann.history() == ["new", "re new"]


def test_it_can_change_only_the_files(make_bot, ann):
    make_bot()
    file = {"name": "f", "media_type": "text/plain", "url": "data:;base64,eA=="}
    ann.send("a", files=[file]), by_use_chat(ann, "a", "a")
    assert [part["type"] for part in ann.get().json()[0]["parts"]] == ["text"]


def test_the_widget_offers_to_answer_again_only_under_the_last_messages_answer(make_site, ann):
    bot = make_site(delivery="inline", retry=Retry(attempts=1))

    @bot.on_message
    def answer(thread, message):
        assert message.text == "b" or thread.attempt > 1
        thread.reply(f"re {message.text}")

    ann.send("a"), ann.send("b")
    assert ann.page()["status"]["again"]["id"] == "b"
    bot.retry_failed()
    assert ann.history()[-1] == "re a" and ann.page()["status"]["again"] is None


def ask_to_pay(bot):
    tokens = {}

    @bot.on_message
    def answer(thread, message):
        tokens.update(thread.approval("pay", 1, choices=["approve", "deny"]))
        thread.reply("Sure?", buttons=tokens)

    return tokens


def sweep_actions(bot):
    actions = bot.setup.storage.actions.of_user(bot.scope.user_ref("web:ann"))
    bot.setup.storage.backend.apply(Delete(ACTION, [each.id for each in actions]))


@pytest.mark.parametrize(
    ("choice", "fails", "is_offered"),
    [("approve", False, False), ("approve", True, True), ("deny", False, True)],
)
def test_the_widget_does_not_offer_to_replace_an_answer_that_was_approved(
    make_site, ann, choice, fails, is_offered
):
    bot = make_site(retry=Retry(attempts=1))
    tokens = ask_to_pay(bot)
    bot.on_action("pay")(lambda thread, action: 1 / 0 if fails else thread.reply("Done"))
    ann.send("a"), settle(bot)
    ann.post("widget/c/click", {"id": "1", "token": tokens[choice]}), settle(bot)
    assert bool(ann.page()["status"]["again"]) == is_offered
    if not is_offered:
        assert ann.send("a", again=True).status_code == 409  # From a tab that lags.
        sweep_actions(bot)
        assert ann.page()["status"]["again"] is None


def press(user, token):
    return user.post("widget/c/click", {"id": token, "token": token})


def ask_beside_others(bot):
    """One reply has a callback and two approvals. Gives each attempt's tokens by label."""
    asked = []

    @bot.on_message
    def answer(thread, message):
        buttons = {"Details": thread.callback("more", 1)}
        buttons |= thread.approval("tip", 1, choices=["tip"])
        asked.append(buttons | thread.approval("pay", 1, choices=["approve", "deny"]))
        thread.reply("Sure?", buttons=asked[-1])

    return asked


@pytest.mark.parametrize("then", ["replies", "is silent", "runs", "fails"])
def test_an_answer_that_was_approved_beside_other_buttons_is_kept(make_site, ann, gate, then):
    bot, paid = make_site(retry=Retry(attempts=1)), []
    asked = ask_beside_others(bot)

    @bot.on_action("pay")
    def pay(thread, action):
        paid.append(1)
        if then == "runs":
            gate.wait()
        if then == "replies":
            thread.reply("Paid")
        assert then != "fails"

    ann.send("a"), settle(bot), press(ann, asked[0]["approve"]), wait_until(lambda: paid)
    state = {"runs": "running", "fails": "failed"}.get(then, "ended")
    wait_until(lambda: ann.page()["status"]["state"] == state)
    assert press(ann, asked[0]["deny"]).status_code == 409
    assert ann.send("a", again=True).status_code == (409 if state == "ended" else 200)
    gate.open(), settle(bot)
    assert len(asked) == 1


def test_an_edit_withdraws_each_approval_of_a_reply(make_site, ann):
    asked = ask_beside_others(bot := make_site())
    ann.send("a"), settle(bot), edit(ann, "a", "new"), settle(bot)
    assert [press(ann, asked[0][each]).status_code for each in ("tip", "approve")] == [410, 410]


def ask_to_tip(thread):
    thread.reply("Tip?", buttons=thread.approval("tip", 1, choices=["y"], allowed="staff"))


def open_names(bot):
    return sorted(each.name for each in bot.approvals())


def test_an_edit_withdraws_what_a_running_click_goes_on_to_ask(make_site, ann, gate):
    tokens, began = ask_to_pay(bot := make_site()), []
    bot.on_action("pay")(lambda thread, action: (began.append(1), gate.wait(), ask_to_tip(thread)))
    ann.send("a"), settle(bot), press(ann, tokens["approve"]), wait_until(lambda: began)
    edit(ann, "a", "new"), gate.open(), settle(bot)
    assert (ann.history(), open_names(bot)) == (["new", "Sure?"], ["pay"])


@pytest.mark.parametrize("then", ["runs on", "fails"])
def test_an_edit_leaves_a_click_that_came_before_its_message(make_site, ann, gate, then):
    tokens, began = ask_to_pay(bot := make_site(retry=Retry(attempts=1))), []

    @bot.on_action("pay")
    def pay(thread, action):
        began.append(1), then == "runs on" and gate.wait(), ask_to_tip(thread)
        assert then == "runs on"

    ann.send("a"), settle(bot), press(ann, tokens["approve"]), wait_until(lambda: began)
    ann.send("b"), then == "fails" and settle(bot)
    edit(ann, "b", "new"), gate.open(), settle(bot)
    _, answer, *rest = ann.history()
    assert answer.startswith("Sure?Tip?") and rest == ["new", "Sure?"]
    assert open_names(bot) == ["pay", "tip"]


@pytest.mark.parametrize("fields", [{"text": "new", "edit": True}, {"again": True}])
@pytest.mark.parametrize("is_stopped", [False, True])
def test_an_approval_that_no_reply_shows_goes_with_its_answer(
    make_site, ann, gate, fields, is_stopped
):
    made = []

    @(bot := make_site()).on_message
    def answer(thread, message):
        made.append(thread.approval(f"refund {len(made)}", 1, choices=["y"], allowed="staff"))
        is_stopped and len(made) == 1 and gate.wait()
        thread.reply("I have asked.")

    ann.send("a"), wait_until(lambda: made)
    is_stopped and bot.cancel(ann.key), gate.open(), settle(bot)
    assert ann.send("a", **fields).status_code == 200
    settle(bot)
    assert open_names(bot) == ["refund 1"]


@pytest.mark.parametrize("is_in_turn", [False, True])
def test_a_message_that_replaces_only_a_reply_withdraws_its_approval(make_site, ann, is_in_turn):
    bot = make_site()
    bot.on_message(lambda thread, said: is_in_turn and said.text == "a" and ask_to_tip(thread))
    ann.send("a"), settle(bot)
    is_in_turn or ask_to_tip(bot.thread(ann.key, user_id="web:ann"))
    reply, fields = bot.transcripts.list("web:ann")[-1], {"actor": "ann", "is_mention": True}
    assert (reply.text, open_names(bot)) == ("Tip?", ["tip"])
    bot.dispatch(Message(id="b", conversation=ann.key, text="b", replaces=[reply.id], **fields))
    settle(bot)
    assert not open_names(bot)


def test_regenerate_goes_ahead_with_one_approval_denied_and_one_open(make_site, ann):
    asked = []

    @(bot := make_site()).on_message
    def answer(thread, message):
        for name in ("pay", "tip"):
            asked.append(thread.approval(name, 1, choices=["approve", "deny"]))
            thread.reply("Sure?", buttons=asked[-1])

    bot.on_action("pay")(lambda thread, action: thread.reply("Not paid"))
    ann.send("a"), settle(bot), press(ann, asked[0]["deny"]), settle(bot)
    assert ann.send("a", again=True).status_code == 200


@pytest.mark.parametrize("then", ["returns", "fails", "is regenerated"])
def test_the_approval_of_a_click_with_no_reply_goes_with_its_answer(make_site, ann, then):
    tokens = ask_to_pay(bot := make_site(retry=Retry(attempts=1)))

    @bot.on_action("pay")
    def pay(thread, action):
        thread.approval("refund", 1, choices=["y"], allowed="staff")
        assert then != "fails"

    ann.send("a"), settle(bot), press(ann, tokens["deny"]), settle(bot)
    ann.send("a", again=True) if then == "is regenerated" else edit(ann, "a", "new")
    settle(bot)
    assert open_names(bot) == ["pay"]


@pytest.mark.parametrize("mode", ["serial", "parallel", "interrupt"])
def test_a_question_that_stays_keeps_its_approval(make_site, ann, gate, mode):
    """Its turn also writes after the edited message."""

    @(bot := make_site(retry=Retry(attempts=1), concurrency=mode)).on_message
    def answer(thread, message):
        if message.text == "a":
            ask_to_tip(thread)
            assert mode != "serial" or thread.attempt > 1
            gate.wait()
        thread.reply(f"re {message.text}")

    ann.send("a"), wait_until(lambda: "Tip?" in str(ann.page()))
    ann.send("b"), wait_until(lambda: "re b" in texts(bot.transcripts.list("web:ann")))
    gate.open(), settle(bot), bot.retry_failed(), settle(bot)
    edit(ann, "b", "new"), settle(bot)
    assert "Tip?" in str(ann.history()) and open_names(bot) == ["tip"]


@pytest.mark.parametrize("fields", [{"text": "new", "edit": True}, {"again": True}])
def test_an_approval_from_before_an_interruption_goes_with_its_question(
    make_site, ann, gate, fields
):
    made = []

    @(bot := make_site(concurrency="interrupt")).on_message
    def answer(thread, message):
        made.append(thread.approval("refund", 1, choices=["y"], allowed="staff"))
        message.text == "a" and gate.wait()
        thread.reply("Refund?", buttons=made[-1])

    ann.send("a"), wait_until(lambda: made)
    ann.send("b"), wait_until(lambda: made[1:]), gate.open(), settle(bot)
    ann.send("b", **fields), settle(bot)
    assert [each.question for each in bot.approvals()] == ["Refund?"]


def test_a_rerun_keeps_its_own_words_though_it_replaces_the_turn_that_it_interrupted(
    make_site, ann, gate
):
    ids = []

    @(bot := make_site(concurrency="interrupt", retry=Retry(delay=0.01))).on_message
    def answer(thread, message):
        ids.append(thread.turn_id)
        gate.wait() if message.text == "a" else ask_to_tip(thread)
        assert len(ids) != 2

    ann.send("a"), wait_until(lambda: ids)
    fields = {"conversation": ann.key, "actor": "ann", "is_mention": True}
    bot.dispatch(Message(id="b", text="b", replaces=ids[:1], **fields))
    wait_until(lambda: ids[2:]), gate.open(), settle(bot)
    assert (texts(bot.transcripts.list("web:ann")), open_names(bot)) == (["b", "Tip?"], ["tip"])


def test_an_edit_discards_a_failed_decision_of_staffs(make_site, ann):
    bot = make_site(retry=Retry(attempts=1))
    bot.on_message(lambda thread, message: ask_to_tip(thread))
    bot.on_action("tip")(lambda thread, action: 1 / 0)
    bot.on_failure(lambda thread, failure: thread.reply("Sorry"))
    ann.send("a"), settle(bot), bot.decide(bot.approvals()[0].id, "y", by="sam"), settle(bot)
    assert (len(bot.failed()), ann.page()["status"]["state"]) == (1, "ended")
    edit(ann, "a", "new"), settle(bot)
    assert not bot.failed()


def test_an_edit_discards_a_failed_decision_on_a_second_question(make_site, ann):
    bot = make_site(retry=Retry(attempts=1))
    bot.on_message(lambda thread, message: ask_to_tip(thread))

    @bot.on_action("tip")
    def ask_again(thread, action):
        thread.reply("Pay?", buttons=thread.approval("pay", 1, choices=["y"], allowed="staff"))

    bot.on_action("pay")(lambda thread, action: 1 / 0)
    ann.send("a"), settle(bot)
    for _ in range(2):
        bot.decide(bot.approvals()[0].id, "y", by="sam"), settle(bot)
    assert len(bot.failed()) == 1
    edit(ann, "a", "new"), settle(bot)
    assert not bot.failed()


def test_regenerate_discards_a_failed_decision_of_staffs(make_site, ann):
    bot = make_site(retry=Retry(attempts=1))
    bot.on_message(lambda thread, message: ask_to_tip(thread))
    bot.on_action("tip")(lambda thread, action: 1 / 0)
    ann.send("a"), settle(bot), bot.decide(bot.approvals()[0].id, "y", by="sam"), settle(bot)
    assert len(bot.failed()) == 1
    [*events(ann.ai(said("a"), trigger="regenerate-message"))], settle(bot)
    assert (bot.failed(), open_names(bot)) == ([], ["tip"])


@pytest.mark.parametrize("allowed", [None, "staff"])
def test_a_handlers_call_is_not_done_when_its_decision_is_discarded(make_site, ann, allowed):
    @(bot := make_site(retry=Retry(attempts=1))).on_message
    def ask(thread, message):
        thread.show(ToolCall("w", "wipe", {}, state="waiting"))
        buttons = thread.approval("wipe", 1, choices=["approve", "deny"], allowed=allowed)
        thread.reply("Wipe?", buttons=buttons)

    bot.on_action("wipe")(lambda thread, action: 1 / 0)
    ann.send("a"), settle(bot), bot.decide(bot.approvals()[0].id, "approve", by="sam"), settle(bot)
    bot.discard(bot.failed()[0].turn_id)
    assert [call["state"] for call in ann.page()["changed"][-1]["tools"]] == ["stopped"]


def test_an_edit_leaves_an_earlier_click_that_runs_beside_it(make_site, ann, gate):
    tokens = ask_to_pay(bot := make_site(concurrency="parallel"))
    bot.on_action("pay")(lambda thread, action: (ask_to_tip(thread), gate.wait()))
    ann.send("a"), settle(bot), press(ann, tokens["approve"])
    wait_until(lambda: "Tip?" in str(ann.page()))
    ann.send("b"), wait_until(lambda: len(ann.page()["status"]["stop"]) == 0)
    edit(ann, "b", "new"), gate.open(), settle(bot)
    assert "Tip?" in str(ann.history()) and "tip" in open_names(bot)


def test_an_approval_from_outside_a_turn_outlasts_a_reply_that_repeats_it(make_site, ann):
    outside = (bot := make_site()).thread(ann.key, user_id="web:ann")
    tokens = outside.approval("pay", 1, choices=["approve", "deny"], allowed=["ann"])
    bot.on_message(lambda thread, message: thread.reply("Still?", buttons=tokens))
    outside.reply("Pay?", buttons=tokens)
    ann.send("a"), settle(bot), edit(ann, "a", "new"), settle(bot)
    assert open_names(bot) == ["pay"]


def test_an_action_that_no_key_opens_prevents_no_edit(make_bot, ann, use_keys):
    use_keys(Fernet.generate_key().decode())
    make_bot().thread(ann.key, user_id="web:ann").callback("more", 1, allowed=["ann"])
    use_keys(Fernet.generate_key().decode())
    ann.send("a"), edit(ann, "a", "new")
    assert ann.history() == ["new", "re new"]


def test_an_edit_keeps_a_reply_of_staffs_that_is_yet_to_be_posted(make_bot, ann, gate):
    bot = make_bot(delivery="background")
    ann.send("a"), settle(bot), bot.take_over(ann.key, "sam"), settle(bot)
    signals.turn_started.connect(hold := lambda **about: gate.wait())
    bot.dispatch(staff_reply("Hello", ann.key, user_id="web:ann"))
    edit(ann, "a", "new"), gate.open(), settle(bot)
    signals.turn_started.disconnect(hold)
    assert ann.history() == ["Dana: Hello", "new"]


def test_the_page_learns_no_choice_that_it_has_no_button_for(make_site, ann):
    @(bot := make_site()).on_message
    def answer(thread, message):
        tokens = thread.approval("check", 1, choices=["ok", "fraud"], allowed="staff")
        thread.reply("Wait", buttons={"ok": tokens["ok"]})

    bot.on_action("check")(lambda thread, action: None)
    ann.send("a"), settle(bot), bot.decide(bot.approvals()[0].id, "fraud", by="sam"), settle(bot)
    assert "fraud" not in str(ann.page())


@pytest.mark.parametrize("fields", [{"text": "new", "edit": True}, {"again": True}])
@pytest.mark.parametrize("between", [0, chat.COUNT])
def test_an_earlier_approval_outlasts_the_reply_that_repeats_it(make_site, ann, fields, between):
    tokens = {}

    @(bot := make_site()).on_message
    def answer(thread, message):
        tokens.update(tokens or thread.approval("pay", 1, choices=["approve", "deny"]))
        thread.reply("Sure?", buttons=tokens)

    ann.send("a"), settle(bot)
    for _ in range(between):
        bot.thread(ann.key).transcript.append("more")
    ann.send("b"), settle(bot)
    assert ann.send("b", **fields).status_code == 200
    settle(bot)
    assert len([*bot.approvals()]) == 1


def test_a_button_whose_key_is_not_its_choice_decides(make_site, ann):
    tokens = {}

    @(bot := make_site()).on_message
    def answer(thread, message):
        tokens.update(thread.approval("pay", 1, choices=["approve", "deny"]))
        thread.reply("Sure?", buttons={f"A: {choice}": token for choice, token in tokens.items()})

    bot.on_action("pay")(lambda thread, action: None)
    ann.send("a"), settle(bot)
    codes = [press(ann, tokens[each]).status_code for each in ("approve", "approve", "deny")]
    settle(bot)
    assert (codes, ann.page()["changed"][-1]["chosen"]) == ([200, 200, 409], "A: approve")


def test_a_callback_beside_an_approval_can_be_pressed_again(make_site, ann):
    asked, pressed = ask_beside_others(bot := make_site()), []
    bot.on_action("more")(lambda thread, action: pressed.append(1))
    ann.send("a"), settle(bot)
    for id_ in "12":
        ann.post("widget/c/click", {"id": id_, "token": asked[0]["Details"]}), settle(bot)
    assert (pressed, len(ann.page()["changed"][-1]["buttons"])) == ([1, 1], 4)


def test_only_the_buttons_of_an_approval_for_staff_are_left_out(make_site, ann):
    @(bot := make_site()).on_message
    def answer(thread, message):
        buttons = thread.approval("pay", 1, choices=["approve"], allowed="staff")
        thread.reply("Pay?", buttons=buttons | {"More": thread.callback("more", 1)})

    ann.send("a"), settle(bot)
    assert [each["label"] for each in ann.page()["changed"][-1]["buttons"]] == ["More"]
    assert "staff have been asked" in ann.history()[-1]


def test_an_approval_that_comes_during_the_request_prevents_regenerate(make_site, ann):
    def context(request, sent):
        if tokens:
            press(User(), tokens["approve"]), settle(bot)

    tokens = ask_to_pay(bot := make_site({"context": context}))
    bot.on_action("pay")(lambda thread, action: thread.reply("Paid"))
    ann.send("a"), settle(bot)
    assert ann.send("a", again=True).status_code == 409
    assert [each["role"] for each in ann.get().json()] == ["user", "assistant"]


@pytest.mark.parametrize("then", ["takeover", "another reply"])
def test_a_stopped_answer_is_kept_once_the_chat_has_gone_on(make_bot, ann, gate, then):
    bot = make_bot(delivery="background")
    bot.on_notice("n")(lambda thread, notice: thread.reply("Shipped"))
    ann.send("slow"), wait_until(lambda: "Begun" in str(ann.page()))
    bot.take_over(ann.key, "sam") if then == "takeover" else ann.post("widget/c/stop")
    gate.open(), settle(bot)
    if then == "another reply":
        bot.dispatch(Notice(id="n", conversation=ann.key, name="n")), settle(bot)
    assert (ann.page()["status"]["again"], ann.send("slow", again=True).status_code) == (None, 409)
    if then == "takeover":
        assert ann.ai(said("slow"), trigger="regenerate-message").status_code == 409
    assert ann.history()[:2] == ["slow", "Begun"]


def test_a_repeated_retry_of_an_approved_answer_is_a_duplicate(make_site, ann, gate):
    bot = make_site(retry=Retry(attempts=1))
    tokens = ask_to_pay(bot)
    bot.on_action("pay")(lambda thread, action: gate.wait() if thread.attempt > 1 else 1 / 0)
    ann.send("a"), settle(bot)
    ann.post("widget/c/click", {"id": "1", "token": tokens["approve"]}), wait_until(bot.failed)
    answers = [ann.send("a", again=True).json() for _ in range(2)]
    gate.open(), settle(bot)
    assert answers == [{"outcome": "queued"}, {"outcome": "duplicate"}]


@pytest.mark.parametrize("is_approval", [True, False])
def test_buttons_that_expired_unused_do_not_keep_an_answer(make_site, ann, is_approval):
    bot = make_site()

    @bot.on_message
    def answer(thread, message):
        if is_approval:
            thread.reply("Sure?", buttons=thread.approval("pay", 1, choices=["approve", "deny"]))
        else:
            thread.reply("Page 1", buttons={"More": thread.callback("more", 1)})
        thread.reply("Take your time.")

    ann.send("a"), settle(bot), sweep_actions(bot)
    assert ann.page()["status"]["again"]
    assert ann.send("a", again=True).json() == {"outcome": "queued"}
    settle(bot)


def test_a_summary_of_the_old_words_goes_too(make_bot, ann, raw):
    bot = make_bot()
    ann.send("a")
    summary = {AGENT_NOTE: {HAS_SUMMARY: True, "parts": ["a summary of it"]}}
    bot.thread(ann.key, user_id="web:ann").transcript.append("", "tool", data=summary)
    edit(ann, "a", "new")
    assert "a summary of it" not in raw()


def test_one_that_would_be_dropped_withdraws_nothing(make_bot, ann, gate):
    bot = make_bot(delivery="background", concurrency="drop")
    bot.on_notice("busy")(lambda thread, notice: gate.wait())
    bot.on_action("pay")(lambda thread, action: None)
    ann.send("ask"), settle(bot)
    bot.dispatch(Notice(id="1", conversation=ann.key, name="busy"))
    assert edit(ann, "ask", "new").status_code == 409
    gate.open()
    assert ann.decide(True).status_code == 200


def test_what_a_running_click_says_goes_too(make_bot, ann, gate):
    bot = make_bot(delivery="background")
    bot.on_action("pay")(lambda thread, action: (gate.wait(), thread.reply("Paid")))
    ann.send("ask"), settle(bot)
    ann.post("widget/c/click", {"id": "1", "token": bot.buttons["approve"]})
    edit(ann, "ask", "new")
    gate.open(), settle(bot)
    assert ann.history() == ["new", "re new"]

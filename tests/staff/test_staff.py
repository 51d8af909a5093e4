"""A person takes over, replies, decides and hands back, beside retries, bursts and erasure."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import count

import pytest
from django.core.management import call_command

from chat_state import Notice, Outlet, Retry, TranscriptsConfig
from chat_state.contrib.pages.reading import ConversationReader
from chat_state.exceptions import InvalidValue, LeaseLost
from chat_state.runtime.engine import workers
from chat_state.runtime.upkeep import sweeps
from chat_state.testing import advance, capture_replies
from chat_state.testing.helpers import wait_until
from tests.support.backends import ALL, DURABLE
from tests.support.events import burst, click, follow_up, mention, staff_reply, texts
from tests.support.processes import die

pytestmark = pytest.mark.backends(*ALL)


@pytest.fixture
def deploy(make_bot, request):
    def deploy(**options):
        bot = make_bot(transcripts=TranscriptsConfig(), **{"retry": Retry()} | options)
        capture = capture_replies(bot)
        bot.replies, bot.tokens, bot.actions = capture.__enter__(), {}, []
        request.addfinalizer(lambda: capture.__exit__(None, None, None))

        @bot.on_message
        def answer(thread, message):
            if message.text == "person":
                thread.ask_for_staff(f"asked on attempt {thread.attempt}")
            if message.text in ("person", "flaky") and thread.attempt == 1:
                raise OSError
            if message.text == "refund":
                bot.tokens = thread.approval("pay", 42, choices=["yes", "no"], allowed="staff")
                thread.reply("Refund 42?", buttons=bot.tokens)
            else:
                thread.reply(" ".join(burst(message)))

        @bot.on_action("pay")
        def pay(thread, action):
            bot.actions.append((action.choice, action.actor, thread.user_id, thread.tenant))

        bot.on_notice("news")(lambda thread, notice: thread.reply("News"))
        return bot

    return deploy


def staff_says(bot, text, key="c"):
    bot.dispatch(staff_reply(text, key))


def said(bot):
    return texts(bot.thread("c").transcript.last(100, everyone=True))


def test_a_request_is_listed_once_and_no_rerun_brings_it_back(deploy):
    bot = deploy()
    bot.dispatch(mention("other", conversation="d")), bot.dispatch(mention("person"))
    [chat] = bot.chats(needs_staff=True)
    assert (chat.conversation, chat.staff_reason, chat.assignee) == (
        "c",
        "asked on attempt 1",
        None,
    )
    assert [each.conversation for each in bot.chats(needs_staff=False)] == ["d"]
    assert bot.chats("web:U1", needs_staff=True) == [chat]
    assert (bot.hand_back("c"), bot.hand_back("c")) == (True, False)
    advance(bot, 100)
    assert texts(bot.replies) == ["other", "person"] and not bot.chats(needs_staff=True)


@pytest.mark.parametrize("concurrency", ["serial", "parallel", "interrupt", "drop"])
def test_messages_reach_only_the_transcript_until_it_is_handed_back(deploy, concurrency):
    bot = deploy(concurrency=concurrency)
    bot.dispatch(mention("flaky"))
    assert [bot.take_over("c", who) for who in ("dana", "eli", "dana")] == [True, False, True]
    bot.dispatch(follow_up("a")), bot.dispatch(mention("b"))
    assert bot.dispatch(mention("b")) == "duplicate" and bot.chats()[0].assignee == "dana"
    bot.thread("c").reply("Hello", author="Dana")
    bot.dispatch(Notice(id="n", conversation="c", name="news"))
    bot.hand_back("c"), advance(bot, 1000), bot.dispatch(mention("c"))
    assert texts(bot.replies) == ["Dana: Hello", "News", "c"]
    assert said(bot) == ["flaky", "a", "b", "Hello", "News", "c", "c"]
    entry = bot.thread("c").transcript.last(100, everyone=True)[3]
    assert (entry.role, entry.author) == ("operator", "Dana")


def test_a_burst_that_is_being_gathered_goes_to_the_person(deploy):
    bot = deploy(debounce=60)
    bot.dispatch(mention("a")), bot.dispatch(mention("b")), bot.take_over("c", "dana")
    bot.dispatch(mention("c"))
    assert said(bot) == ["a", "b", "c"]
    bot.hand_back("c"), bot.dispatch(mention("d")), advance(bot, 100)
    assert texts(bot.replies) == ["d"]


def test_a_running_answer_stops_and_those_behind_it_are_kept(make_channel, gate):
    bot, lost = make_channel(concurrency="serial", transcripts=TranscriptsConfig()), []

    @bot.on_message
    def answer(thread, message):
        gate.wait()
        try:
            thread.transcript.append("too late")
        except LeaseLost:
            lost.append(message.text)

    with gate.holding(bot, mention("a")):
        bot.dispatch(mention("b"))
        assert bot.take_over("c", "dana")
    assert (lost, said(bot), bot.failed()) == (["a"], ["a", "b"], [])


def test_of_many_who_take_over_at_once_one_wins(deploy):
    bot = deploy()
    with ThreadPoolExecutor(6) as pool:
        won = [*pool.map(lambda who: bot.take_over("c", who) and who, "abcdef")]
    assert [*filter(None, won)] == [bot.chats(needs_staff=True)[0].assignee]


def test_it_outlasts_sweeps_and_a_users_erasure_but_not_its_own(deploy, store):
    bot = deploy(dedup_ttl=0.01)
    bot.dispatch(mention("person")), bot.take_over("c", "dana"), bot.erase_user("web:U1")
    wait_until(
        lambda: store.now() > bot.setup.turns.load(bot.scope.conversation("c")).head.expires_at
    )
    call_command("cleanup_expired", verbosity=0)
    [chat] = bot.chats(needs_staff=True)
    assert (chat.assignee, chat.staff_reason, chat.user_id) == ("dana", "", None)
    bot.dispatch(mention("a", actor="U2")), bot.erase_conversation("c"), bot.dispatch(mention("b"))
    assert texts(bot.replies) == ["b"] and not bot.chats(needs_staff=True)


def test_only_staff_decide_an_approval_that_is_theirs_and_only_once(deploy):
    bot = deploy(identify_tenant=lambda event: event.data["team"])
    bot.dispatch(mention("refund", data={"team": "t"})), bot.take_over("c", "dana")
    [approval] = bot.approvals()
    assert (approval.question, approval.choices, approval.is_for_staff) == (
        "Refund 42?",
        ("yes", "no"),
        True,
    )
    assert bot.approvals("c") == [approval] and not bot.approvals("d")
    assert not bot.replies[0].buttons and bot.dispatch(click(bot.tokens["yes"])) == "forbidden"
    with pytest.raises(InvalidValue, match="choices"):
        bot.decide(approval.id, "maybe", by="dana")
    outcomes = [bot.decide(id_, "yes", by="dana") for id_ in (approval.id, approval.id, "other")]
    assert outcomes == ["queued", "already_decided", "expired"] and not bot.approvals()
    assert bot.actions == [("yes", "dana", "web:U1", "t")]


@pytest.mark.backends("memory")
def test_bad_arguments_are_named(deploy):
    thread = deploy().thread("c")
    for call, cause in (
        (lambda: thread.reply("a", author=" "), "author"),
        (lambda: thread.reply(iter("a"), author="Dana"), "stream"),
        (lambda: thread.callback("a", 1, allowed="staff"), "approval"),
        (lambda: thread.approval("a", 1, choices=["y"], allowed="staff", anywhere=True), "list"),
    ):
        with pytest.raises(InvalidValue, match=cause):
            call()


def test_a_failed_message_goes_to_the_person_too(deploy):
    bot = deploy(retry=Retry(attempts=1))
    bot.dispatch(mention("flaky")), bot.take_over("c", "dana"), bot.hand_back("c")
    assert (bot.retry_failed(), said(bot), bot.replies) == (0, ["flaky"], [])


def test_a_message_of_no_user_reaches_the_person(deploy):
    bot = deploy(identify_user=lambda event: None)
    bot.take_over("c", "dana"), bot.dispatch(mention("a"))
    assert said(bot) == ["a"]


@pytest.mark.parametrize("how", ["deleted", "erased after its entries"])
def test_a_reason_goes_with_what_it_may_quote(deploy, how):
    bot = deploy()
    bot.dispatch(mention("person"))
    if how == "deleted":
        bot.delete_message("c", "person")
    else:
        entries = bot.setup.storage.transcripts
        entries.delete(bot.scope.user_ref("web:U1")), bot.erase_user("web:U1")
    assert bot.chats(needs_staff=True)[0].staff_reason == ""


def test_a_decisions_next_approval_is_for_staff_and_no_export_names_them(deploy):
    bot = deploy()
    bot.on_action("first")(lambda thread, action: thread.approval("pay", 2, choices=["yes"]))
    bot.thread("c", user_id="ann").approval("first", 1, choices=["yes"], allowed="staff")
    bot.decide(bot.approvals()[0].id, "yes", by="dana.login")
    assert bot.approvals()[0].is_for_staff and "dana" not in str(bot.export_user("ann"))


def test_a_tenants_cap_holds_up_no_message_for_staff(make_channel, gate):
    kept = {"transcripts": TranscriptsConfig(), "max_running_per_tenant": 1}
    bot = make_channel(concurrency="serial", **kept)
    bot.on_message(lambda thread, message: gate.wait())
    bot.take_over("c", "dana")
    with gate.holding(bot, mention("busy", conversation="d")):
        bot.dispatch(mention("a"))
        assert said(bot) == ["a"]


def test_a_timer_that_falls_due_during_a_takeover_fires_once(deploy):
    bot = deploy()
    bot.on_timer("nudge")(lambda thread, timer: thread.reply("Still there?"))
    bot.thread("c").schedule("nudge", after=60), bot.take_over("c", "dana")
    bot.dispatch(mention("a")), advance(bot, 100), bot.hand_back("c"), advance(bot, 100)
    assert (texts(bot.replies), said(bot)) == (["Still there?"], ["a", "Still there?"])


@pytest.mark.backends(*DURABLE)
@pytest.mark.quick_for(["postgres"], ["redis"])
def test_a_kill_after_any_write_of_a_takeover_and_a_reply(make_channel, store, children, tape):
    class Taped(Outlet):
        def post(self, part):
            if [self.conversation, part.mark] not in tape.read("posted"):
                tape.add("posted", self.conversation, part.mark)

    def shift(key):
        bot.take_over(key, "dana"), staff_says(bot, "Hello", key)

    def killed_shift(key, writes):
        def write_and_die(self, *arguments):
            outcome = write(self, *arguments)
            return outcome if next(left) else die()

        backend, left = type(store.storage.backend), count(writes, -1)
        write, backend.write = backend.write, write_and_die
        shift(key)

    options = {"transcripts": TranscriptsConfig(), "retry": Retry(delay=600), "lock_ttl": 0.5}
    bot = make_channel(concurrency="serial", **options)
    bot.add_outlet("c", Taped), bot.on_message(lambda thread, message: 1 / 0)
    keys = []
    for writes in count():
        keys.append(key := f"c{writes}")
        bot.dispatch(mention("a", conversation=key)), bot.dispatch(mention("b", conversation=key))
        if not children.fork(partial(killed_shift, key, writes)).was_killed():
            break
        shift(key)
    wait_until(lambda: not (bot.resume() or bot.setup.turns.busy(bot.scope)))
    for key in keys:
        assert texts(bot.thread(key).transcript.last(9, everyone=True)) == ["a", "b", "Hello"]
    assert len(keys) > 5 and sorted(key for key, _ in tape.read("posted")) == sorted(keys)


def test_staff_and_their_customer_do_not_wait_for_a_turn_that_is_retrying(deploy):
    bot, attempts = deploy(retry=Retry(delay=600)), []

    @bot.on_notice("shaky")
    def shaky(thread, notice):
        attempts.append(notice.id)
        thread.reply(f"Notice {notice.id} {1 // (len(attempts) > 1)}")

    for id_ in "12":
        bot.dispatch(Notice(id=id_, conversation="c", name="shaky"))
    bot.dispatch(mention("a")), bot.take_over("c", "dana")
    staff_says(bot, "Hello"), bot.dispatch(mention("b")), staff_says(bot, "Bye")
    assert said(bot) == ["a", "Hello", "b", "Bye"]
    advance(bot, 2000)
    assert (attempts, said(bot)[4:]) == (["1", "1", "2"], ["Notice 1 1", "Notice 2 1"])


def test_staff_replies_keep_their_order_and_let_no_handler_pass(make_bot, gate):
    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(delay=600))
    posted, is_down = [], [True]

    class Shaky(Outlet):
        def post(self, part):
            posted.append(part.text * (1 // (not is_down)))

    bot.add_outlet("c", Shaky), bot.on_notice("slow")(lambda thread, notice: gate.wait())
    bot.on_timer("nudge")(lambda thread, timer: posted.append("timer"))
    bot.take_over("c", "dana")
    with gate.holding(bot, Notice(id="1", conversation="c", name="slow")):
        bot.thread("c").schedule("nudge", after=0)
        for text in "abc":
            staff_says(bot, text)
        queue = bot.setup.turns.unfinished(bot.scope.conversation("c"))
        assert len({turn.position for turn in queue}) == 4 and not posted
        is_down.clear()
    advance(bot, 2000)
    assert posted == ["Dana: a", "Dana: b", "Dana: c", "timer"]


def test_a_reason_and_a_title_go_with_the_channels_retention(make_bot):
    bot = make_bot(transcripts=TranscriptsConfig(retention=0.2))
    bot.on_message(lambda thread, message: (thread.ask_for_staff("x"), thread.set_title("y")))
    bot.dispatch(mention())
    chats, id_ = bot.setup.storage.chats, bot.scope.conversation("c").id
    assert (chats.get(id_).staff_reason, chats.get(id_).title) == ("x", "y")

    def is_blank():
        sweeps.sweep(bot.store, "sweep_transcripts")
        return not (chats.get(id_).staff_reason or chats.get(id_).title)

    wait_until(is_blank, timeout=5)
    assert chats.get(id_).staff_since


@pytest.mark.backends("memory")
@pytest.mark.parametrize("sender", ["staff", "customer"])
def test_a_turn_that_passes_one_whose_wake_is_on_its_way_gets_a_wake(deploy, monkeypatch, sender):
    bot, sent = deploy(), []
    monkeypatch.setattr(workers, "start", lambda setup: None)
    monkeypatch.setattr(bot.setup.delivery, "runs_in_caller", lambda: False)
    monkeypatch.setattr(bot.setup.delivery, "may_claim", lambda **_: nullcontext(False))
    monkeypatch.setattr(bot.setup.delivery, "wake", lambda wake, at: sent.append(wake))
    bot.take_over("c", "dana"), bot.dispatch(Notice(id="1", conversation="c", name="news"))
    staff_says(bot, "Hello") if sender == "staff" else bot.dispatch(mention("Hello"))
    for wake in sent:
        workers.answer_in_task(bot.setup, "c", wake.turn_id)
    assert said(bot) == ["Hello", "News"]


@pytest.mark.backends("memory")
def test_a_page_follows_the_handlers_answer_while_a_staff_reply_waits(make_bot, gate):
    class Down(Outlet):
        def post(self, part):
            raise OSError

    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(delay=600))
    bot.add_outlet("c", Down), bot.on_notice("slow")(lambda thread, notice: gate.wait())
    bot.take_over("c", "dana")
    with gate.holding(bot, Notice(id="1", conversation="c", name="slow")):
        staff_says(bot, "Hello")
        view = ConversationReader(bot.setup, bot.scope.conversation("c"), 20).read("any").view
    assert (view.state(view.current_answer()), view.states) == ("running", {"running", "retrying"})

"""What the model is told of earlier turns, however they ended."""

import asyncio
import threading
from concurrent.futures import wait
from functools import partial
from itertools import pairwise

import pytest
from asgiref.sync import sync_to_async

from chat_state import Notice, TranscriptsConfig
from chat_state.exceptions import RetryLater
from chat_state.process.threads import helper_pool
from chat_state.testing import advance
from chat_state.testing.helpers import wait_until
from tests.agents.shop import FRAMEWORKS, Shop, not_a_graph
from tests.support import backends
from tests.support.events import click, mention, texts
from tests.support.models import calls, lines, says, summary

pytestmark = pytest.mark.backends("postgres")


def results(request):
    return [line for line in lines(request) if line.startswith("result")]


@pytest.mark.backends(*backends.ALL)
@pytest.mark.quick_for(("postgres",), ("redis", "stop"), ("memory", "interrupt"))
@pytest.mark.parametrize("ending", ["stop", "interrupt", "fail"])
def test_a_call_that_completed_is_remembered_and_one_that_was_cut_short_is_unknown(
    shop, model, ending
):
    bot = shop.deploy(concurrency="interrupt")
    did_it_work, elsewhere = mention("Did it work?"), []

    @shop.tool
    async def book():
        shop.ran.append("book")
        # Until its sibling has completed.
        await sync_to_async(wait_until)(lambda: len(bot.transcripts.list("web:U1")) >= 3)
        if ending == "fail":
            raise RetryLater(400)
        end = partial(bot.cancel, "c") if ending == "stop" else partial(bot.dispatch, did_it_work)
        elsewhere.append(helper_pool.submit(end))
        await asyncio.Event().wait()

    model.script += [[calls("look_up", order=1), calls("book")], says("Let me see")]
    bot.dispatch(mention("Book it")), advance(bot, 1000)
    wait(elsewhere), bot.dispatch(did_it_work)
    assert texts(shop.posted) == ["Let me see"]
    looked, booked = results(model.requests[-1])
    assert "19.90" in looked and shop.ran.count("look_up 1") == 1
    assert "outcome is unknown" in booked
    assert lines(model.requests[-1])[-1] == "user: Did it work?"


def test_a_sibling_of_a_call_that_raises_is_not_repeated(shop, model):
    has_begun, has_raised = threading.Event(), threading.Event()

    @shop.tool
    def pay():
        has_begun.set(), has_raised.wait(30)
        shop.ran.append("pay")

    @shop.tool
    async def flaky():
        await asyncio.to_thread(has_begun.wait, 30)
        if shop.thread.attempt < 3:
            asyncio.get_running_loop().call_later(0.05, has_raised.set)
            raise RetryLater(5)

    model.script += [[calls("pay"), calls("flaky")], says("Paid")]
    bot = shop.deploy()
    bot.dispatch(mention()), advance(bot, 100)
    assert (shop.ran, texts(shop.posted), len(model.requests)) == (["pay"], ["Paid"], 2)


def test_large_results_are_shortened_oldest_first_and_no_message_is_lost(shop, model):
    @shop.tool
    async def fetch(page: int):
        return f"page {page} " + "x" * 125_000

    model.refuses = lambda text: len(text) > 400_000
    bot = shop.deploy()
    for page in range(4):
        model.script += [calls("fetch", page=page), says(f"Read {page}")]
        bot.dispatch(mention(f"Read page {page}"))
    assert (len(model.requests), len(shop.posted)) == (8, 4)
    assert [len(line) > 125_000 for line in results(model.requests[-1])] == [
        False,
        False,
        True,
        True,
    ]
    assert "page 0" in results(model.requests[-1])[0]
    assert lines(model.requests[-1])[0] == "user: Read page 0"


@pytest.mark.parametrize("size", [10, 3000, 9000])
def test_history_size_bounds_the_characters_of_earlier_turns(shop, model, size):
    bot = shop.deploy(history_size=size)
    for number in range(8):
        model.script.append(says("y" * 1000))
        bot.dispatch(mention(f"{number} " + "x" * 1000, id=number))
    *earlier, own = lines(model.requests[-1])
    # It is cut to half, and the framework's form of a message has more than its text.
    assert size / 4 - 100 < len("".join(earlier)) < size + 500 and len(own) > 1000


def test_history_counts_what_people_read_however_many_calls_come_with_it(shop, model):
    bot = shop.deploy(history=2)
    for number in range(14):
        bot.thread("c").transcript.append(f"earlier {number}")
    model.script += [*(calls("look_up", order=n) for n in range(8)), says("B"), says("C")]
    bot.thread("c").transcript.append("one too many"), bot.dispatch(mention("b"))
    assert len(model.requests[0]["input"]) == 4  # With the note that earlier ones are left out.
    bot.dispatch(mention("c"))
    *start, reply, own = lines(model.requests[-1])
    assert (start, reply, own) == (lines(model.requests[-2]), "assistant: B", "user: c")


@pytest.mark.backends("memory")
@pytest.mark.parametrize(
    ("options", "turns", "length"),
    [({"history": 4}, 24, 10), ({"history_size": 20_000}, 30, 500), ({}, 110, 10)],
    ids=["count", "size", "defaults"],
)
@pytest.mark.quick_for([24], ["pydantic_ai", 30])
def test_most_requests_start_as_the_one_before(shop, model, options, turns, length):
    bot = shop.deploy(**options)
    for number in range(turns):
        model.script.append(says("y" * length))
        bot.dispatch(mention(f"{number} " + "x" * length, id=number))
    sent = [request["input"] for request in model.requests]
    matches = [new[: len(old)] == old for old, new in pairwise(sent)]
    assert 0.8 <= sum(matches) / len(matches) < 1
    if "history_size" not in options:
        least = options.get("history", 50)
        assert all(len(each) > min(least, 2 * at) for at, each in enumerate(sent))


@pytest.mark.backends("memory")
@pytest.mark.parametrize("shop", ["pydantic_ai"], indirect=True)
def test_old_results_are_shortened_many_at_a_time(shop, model):
    @shop.tool
    async def fetch():
        return "x" * 20_000

    bot = shop.deploy()
    for number in range(13):
        model.script += [calls("fetch"), says("Read")]
        bot.dispatch(mention(id=number))
    shortened = [str(each).count("Shortened") for each in model.requests]
    assert len({*shortened}) == 2 and shortened[-1] >= 4


@pytest.mark.backends("memory")
def test_a_second_speaker_changes_no_earlier_message(shop, model):
    bot = shop.deploy()
    model.script += [says("A"), says("B"), says("C")]
    for text, actor in ("a", "U1"), ("b", "U2"), ("c", "U1"):
        bot.dispatch(mention(text, actor=actor))
    first, second, third = map(lines, model.requests)
    assert second[:1] == first and third[: len(second)] == second and third[-1] == "user: U1: c"


@pytest.mark.backends("postgres", "redis")
@pytest.mark.parametrize("ending", ["stop", "discard"])
@pytest.mark.quick_for(["postgres", "stop"], ["redis", "pydantic_ai", "discard"])
def test_a_message_that_was_given_up_is_not_left_to_be_acted_on(shop, model, ending):
    model.script += [529 if ending == "stop" else 401, says("Fine")]
    bot = shop.deploy()
    bot.dispatch(mention("Delete my account"))
    assert bot.cancel("c") if ending == "stop" else bot.discard(bot.failed()[0].turn_id)
    bot.dispatch(mention("Never mind"))
    _, remark, _ = lines(model.requests[-1])
    assert remark.startswith("assistant: [That request was cancelled")


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_message_that_another_turn_answers_is_not_acted_on_twice(shop, model, has_finished):
    model.script += [529, 529 if has_finished else says("Welcome"), says("Set"), says("Welcome")]
    bot = shop.deploy(concurrency="parallel")
    bot.dispatch(mention("Remind me")), advance(bot, 6), bot.dispatch(mention("Thanks"))
    advance(bot, 100)
    thanks = [each for each in map(lines, model.requests) if each[-1] == "user: Thanks"]
    assert len(thanks) == 1 + has_finished
    assert all("separate answer" in remark for _, remark, _ in thanks)


def test_a_result_whose_call_was_capped_away_is_still_told(shop, model):
    bot = shop.deploy(TranscriptsConfig(max_per_user=3))
    model.script += [calls("look_up", order=7), says("Sent"), says("Yes")]
    bot.dispatch(mention("a")), bot.dispatch(mention("b"))
    told = lines(model.requests[-1])[0]
    assert 'look_up({"order": 7})' in told and "19.90" in told


def test_a_rerun_has_its_message_when_its_own_calls_have_capped_that_away(shop, model):
    bot = shop.deploy(TranscriptsConfig(max_per_user=2))
    model.script += [calls("look_up", order=7), 529, says("Sent")]
    bot.dispatch(mention("a")), advance(bot, 100)
    assert model.requests[1]["input"] == model.requests[2]["input"]


@not_a_graph
def test_more_than_fits_in_one_entry_or_one_approval(shop, model):
    @shop.tool
    async def fetch(page: int):
        shop.ran.append(page)
        return "x" * 2**20

    model.script += [[calls("fetch", page=n) for n in range(9)], calls("refund", order=1, note="")]
    model.script += [says("Done"), says("Bye")]
    huge = shop.image("data:image/png;base64," + "A" * 8_700_000)
    shop.deploy(prompt=[huge]).dispatch(mention("a"))
    bot = shop.deploy()
    bot.dispatch(click(shop.posted[0].buttons["approve"])), bot.dispatch(mention("b"))
    assert (texts(shop.posted[1:]), len(shop.ran)) == (["Done", "Bye"], 10)
    assert len(str(model.requests[-1])) < 220_000


@pytest.mark.backends(*backends.ALL)
def test_an_operators_words_reach_the_model_as_a_persons(shop, model):
    bot = shop.deploy()
    model.script += [says("A"), says("B")]
    bot.dispatch(mention("a"))
    bot.transcripts.append("web:U1", "I sent it", role="operator", conversation="c", platform="web")
    bot.thread("c").transcript.append("It is on its way")
    bot.dispatch(mention("b"))
    first, _, *theirs, _ = lines(model.requests[-1])
    assert first == "user: a" and all("A person" in line for line in theirs)
    assert [line.rpartition("] ")[2] for line in theirs] == ["I sent it", "It is on its way"]
    assert bot.erase_conversation("c")["transcripts"] == 6


def test_the_instructions_are_not_stored_and_erasure_takes_the_calls(shop, model):
    if not shop.is_openai:
        shop.options["system_prompt"] = "More secret rules."
    bot = shop.deploy()
    model.script += [calls("look_up", order=1), says("Sent"), calls("refund", order=1, note="")]
    model.script += [says("Hi")]
    bot.dispatch(mention("a")), bot.dispatch(mention("Refund it"))
    export = str(bot.export_user("web:U1"))
    assert (
        "secret rules" in str(model.requests[1])
        and "secret rules" not in export
        and "19.90" in export
    )
    bot.erase_user("web:U1"), bot.dispatch(mention("b"))
    assert [line for line in lines(model.requests[-1]) if "rules" not in line] == ["user: b"]


def test_the_other_frameworks_calls_are_told_as_text(shop, model):
    model.script += [calls("look_up", order=1), says("Sent"), says("Yes")]
    [other, _] = (each for each in FRAMEWORKS.values() if each is not shop.framework)
    Shop(other, shop.make_bot).deploy().dispatch(mention("a"))
    shop.deploy().dispatch(mention("b"))
    _, told, reply, _ = lines(model.requests[-1])
    assert "19.90" in told and reply == "assistant: Sent"


@pytest.mark.backends("memory")
def test_a_history_that_is_deleted_during_a_run_stays_deleted(shop, model):
    bot = shop.deploy()

    @shop.tool
    def forget():
        bot.transcripts.delete("web:U1")

    model.script += [says("Noted 4242"), [calls("forget")], says("Done")]
    shop.failures = 1
    for text in ("My card is 4242", "Forget 4242"):
        bot.dispatch(mention(text)), advance(bot, 100)
    assert "4242" not in str(bot.export_user("web:U1")) and texts(shop.posted)[-1] == "Done"


@pytest.mark.backends("memory")
def test_a_history_that_is_deleted_while_an_approval_waits_stays_deleted(shop, model):
    bot = shop.deploy()
    model.script += [calls("refund", order=1, note="card 4242"), says("Done"), says("Hello")]
    bot.dispatch(mention("Refund to card 4242"))
    bot.transcripts.delete("web:U1")
    bot.dispatch(click(next(iter(shop.posted[-1].buttons.values()))))
    assert shop.ran == ["refund 1"] and "card 4242" not in str(bot.transcripts.list("web:U1"))
    bot.dispatch(mention("Hi"))
    assert "user: [You called refund. Its result: paid]" in lines(model.requests[-1])


@pytest.mark.backends("postgres", "redis")
@pytest.mark.parametrize("is_under_way", [False, True])
@pytest.mark.parametrize("has_call", [False, True])
def test_a_providers_summary_goes_with_a_message_that_it_covers(
    shop, model, is_under_way, has_call
):
    bot = shop.deploy()

    def summing_up():
        assert not is_under_way or bot.delete_message("c", "4242")
        return [summary(), calls("look_up", order=1) if has_call else says("Sent")]

    model.script += [says("Noted"), summing_up, *[says("Sent")] * has_call, says("Hello")]
    bot.dispatch(mention("4242")), bot.dispatch(mention("Where?"))
    assert is_under_way or bot.delete_message("c", "4242")
    bot.dispatch(mention("Hi"))
    told = lines(model.requests[-1])
    assert "compaction" not in told and told[-2:] == ["assistant: Sent", "user: Hi"]
    assert ("19.90" in str(told)) == has_call


@pytest.mark.parametrize("do_both_sum_up", [False, True])
def test_a_providers_summary_hides_no_parallel_turn(shop, model, do_both_sum_up):
    @shop.tool
    async def look_up(order: int):
        await bot.adispatch(mention("My order is 4711"))
        return "Sent"

    bot, noted = shop.deploy(concurrency="parallel"), [*[summary()] * do_both_sum_up, says("Noted")]
    model.script += [calls("look_up", order=1), noted, [summary(), says("A")], says("B")]
    bot.dispatch(mention("First")), bot.dispatch(mention("Which?"))
    assert lines(model.requests[-1]) == [
        *("user: First", "call look_up", "result: Sent"),
        *("user: My order is 4711", "assistant: Noted", "assistant: A", "user: Which?"),
    ]


def test_summaries_from_while_an_approval_waited_hide_no_result_of_its_call(shop, model):
    bot = shop.deploy()
    model.script += [calls("refund", order=1, note=""), *([summary(), says(t)] for t in "AB")]
    model.script += [says("Refunded"), says("Yes")]
    for text in ("Refund", "a", "b"):
        bot.dispatch(mention(text))
    assert "compaction" in lines(model.requests[-1])
    bot.dispatch(click(shop.posted[0].buttons["approve"])), bot.dispatch(mention("Done?"))
    for request in model.requests[-2:]:
        assert "result: paid" in lines(request) and "compaction" not in lines(request)


def test_a_summary_hides_no_result_of_a_call_whose_turn_had_failed(shop, model):
    errors = [RetryLater(400)] * 3

    @shop.tool
    async def refund(order: int, note: str):
        if errors:
            raise errors.pop()
        return "paid"

    bot = shop.deploy()
    model.script += [calls("refund", order=1, note=""), [summary(), says("A")], says("Done")]
    bot.dispatch(mention("Refund")), bot.dispatch(click(shop.posted[0].buttons["approve"]))
    advance(bot, 2000), bot.dispatch(mention("a"))
    assert bot.retry_failed() == 1
    model.script.append(says("Yes")), bot.dispatch(mention("Done?"))
    told = lines(model.requests[-1])
    assert "result: paid" in told and "compaction" not in told


def test_a_summary_that_is_left_out_takes_no_call_with_it(shop, model):
    bot = shop.deploy()
    model.script += [401, says("A"), [summary(), calls("refund", order=1, note="")], says("B")]
    bot.dispatch(mention("Refund")), bot.dispatch(mention("a")), bot.retry_failed()
    bot.dispatch(mention("Well?"))
    told = lines(model.requests[-1])
    assert "call refund" in told and "waits for" in str(told) and "compaction" not in told


def test_a_retried_turn_gets_no_summary_of_later_turns(shop, model):
    bot = shop.deploy()
    model.script += [401, 401, calls("refund", order=1, note=""), says("L")]
    bot.dispatch(mention("a")), bot.dispatch(mention("b")), bot.retry(bot.failed()[0].turn_id)
    bot.dispatch(mention("later"))
    model.script += [[summary(), says("Refunded")], says("B")]
    bot.dispatch(click(shop.posted[0].buttons["approve"])), bot.retry_failed()
    told = lines(model.requests[-1])
    assert told[-2:] == ["assistant: Refunded", "user: b"] and "compaction" not in told


def test_a_summary_hides_no_late_answer_from_a_retried_turn(shop, model):
    bot = shop.deploy()
    model.script += [401, says("X"), [summary(), says("B")], 401, says("Late"), says("C")]
    for text in "axbc":
        bot.dispatch(mention(text))
    assert bot.retry_failed() == 2
    told = lines(model.requests[-1])
    assert "assistant: Late" in told and "compaction" not in told


def test_refused_words_are_left_out_with_their_turns_summary(shop, model):
    async def passes(output):
        return output != "Bad"

    shop.guard(passes)
    bot = shop.deploy()
    model.script += [[summary(), calls("look_up", order=1)], says("Bad"), says("B")]
    bot.dispatch(mention("evil")), bot.dispatch(mention("Hi"))
    told = lines(model.requests[-1])
    assert "user: evil" not in told and "compaction" not in told


def test_a_retried_turns_summary_costs_no_answer_its_place(shop, model):
    bot = shop.deploy(history=4)
    model.script += [401, *(says(f"r{n}") for n in range(9)), [summary(), says("Late")], says("B")]
    for text in ("a", *(f"m{n}" for n in range(9))):
        bot.dispatch(mention(text))
    bot.retry_failed(), bot.dispatch(mention("What?"))
    assert lines(model.requests[-1])[-3:] == ["assistant: r8", "assistant: Late", "user: What?"]


def test_a_rerun_writes_no_summary_of_a_message_that_was_deleted_since(shop, model):
    bot = shop.deploy()
    model.script += [says("Noted"), [summary(), says("Sent")], says("Hello")]
    bot.dispatch(mention("4242"))
    shop.failures = 1
    assert bot.dispatch(mention("Where?")) == "queued" and bot.delete_message("c", "4242")
    advance(bot, 100)
    bot.dispatch(mention("Hi"))
    told = lines(model.requests[-1])
    assert "compaction" not in told and told[-2:] == ["assistant: Sent", "user: Hi"]


def test_a_result_quotes_no_arguments_that_are_deleted_as_it_is_written(shop, model, monkeypatch):
    bot = shop.deploy()
    transcripts = bot.setup.storage.transcripts
    append = transcripts.append

    def delete_first(fence, entry, *rest):
        if '"result"' in entry.data and "4242" in entry.data:
            transcripts.delete(entry.user_ref)
        return append(fence, entry, *rest)

    monkeypatch.setattr(transcripts, "append", delete_first)

    @shop.tool
    def note(card: str):
        return "noted"

    model.script += [calls("note", card="4242"), says("Done")]
    bot.dispatch(mention("Note it"))
    stored = str(bot.transcripts.list("web:U1"))
    assert "noted" in stored and "4242" not in stored


def test_turns_that_are_retried_together_are_told_what_they_would_have_been(shop, model):
    bot, script = shop.deploy(), [calls("look_up", order=1), says("Sent"), says("Welcome")]
    model.script += [*script, 401, 401, *script]
    for where in ("with no fault", "c"):
        for text in ("Where?", "Thanks"):
            bot.dispatch(mention(text, conversation=where))
    assert bot.retry_failed() == 2 and not bot.failed()
    assert lines(model.requests[-1]) == lines(model.requests[2])


def test_a_retried_turn_is_told_what_came_of_an_earlier_ones_approval(shop, model):
    bot = shop.deploy()
    model.script += [401, 401, calls("refund", order=1, note=""), says("Refunded"), says("B")]
    bot.dispatch(mention("a")), bot.dispatch(mention("b")), bot.retry(bot.failed()[0].turn_id)
    bot.dispatch(click(shop.posted[-1].buttons["approve"])), bot.retry_failed()
    assert lines(model.requests[-1])[-3:] == ["result: paid", "assistant: Refunded", "user: b"]


@pytest.mark.backends("memory")
def test_a_notice_is_told_to_the_model_and_remembered(shop, model):
    bot = shop.deploy()
    bot.on_notice("built")(bot.setup.handlers.find(["on_message"]))
    model.script += [says("It is built"), says("Yes")]
    bot.dispatch(Notice(id="n", conversation="c", name="built", data={"build": 7}))
    bot.dispatch(mention("Is it?"))
    notice, *rest = lines(model.requests[-1])
    assert 'built: {"build":7}' in notice and rest == ["assistant: It is built", "user: Is it?"]

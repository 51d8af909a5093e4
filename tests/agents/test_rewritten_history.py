"""A history that a graph has redacted, trimmed or summed up still follows the transcript."""

from dataclasses import replace
from functools import partial

import pytest
from langchain.agents import middleware
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import interrupt

from chat_state import File, Thread, TranscriptsConfig
from chat_state.testing import advance
from tests.agents.shop import FRAMEWORKS, PIXELS, Shop, chat_model
from tests.agents.test_forgetting import stored_for
from tests.support import backends
from tests.support.events import click, mention
from tests.support.models import calls, lines, says

pytestmark = pytest.mark.backends("postgres")
ADDRESS = "a@example.com"
MINE = f"I am {ADDRESS}"


def redact_last(state, runtime):
    last = state["messages"][-1]
    return {"messages": last.model_copy(update={"content": last.text.replace(ADDRESS, "[hidden]")})}


def summing(last, first_kept=None):
    """When ``last`` is said, sums up all before ``first_kept``, or else the first exchange."""

    def sum_up(state, runtime):
        texts = [each.text.rpartition(": ")[2] for each in state["messages"]]
        if texts[-1] != last or texts[0] == "A summary":
            return None
        kept = state["messages"][texts.index(first_kept) if first_kept else 2 :]
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), HumanMessage("A summary"), *kept]}

    return sum_up


LAYERS = {
    "redacts all": middleware.PIIMiddleware("email"),
    "redacts the last": middleware.before_agent(redact_last),
    "sums up": middleware.before_agent(summing(MINE)),
}
redacting = pytest.mark.parametrize("layer", ["redacts all", "redacts the last"])


@pytest.fixture
def shop(make_bot, model):
    return Shop(FRAMEWORKS["langgraph"], make_bot)


@pytest.fixture(params=LAYERS)
def layer(request):
    return request.param


@pytest.fixture
def deploy(shop, model, layer):
    """Gives a bot whose graph rewrites its history at ``MINE``, after a first exchange."""

    def deploy(*script, **options):
        shop.middleware.append(LAYERS[layer])
        bot = shop.deploy(**options)
        model.script += [says("Hello"), *script]
        bot.dispatch(mention("First"))
        return bot

    return deploy


@pytest.fixture
def with_file(monkeypatch):
    """Makes a message with a file, whose content is its reference."""
    monkeypatch.setattr(Thread, "download", lambda _, file, limit: file.reference.encode())

    def with_file(text, name="a.txt", reference="r"):
        return replace(
            mention(text, id=text.strip() or name), files=(File(name=name, reference=reference),)
        )

    return with_file


def say(bot, *texts, **fields):
    for text in texts:
        bot.dispatch(mention(text, **fields))


def keeps_its_start(model):
    return told(model)[:-2] == lines(model.requests[-2])


def told(model):
    return lines(model.requests[-1])


def approve(bot, reply):
    return bot.dispatch(click(reply.buttons["approve"]))


# Redactions


@redacting
@pytest.mark.parametrize("first", [401, 529, calls("refund", order=1, note="")], ids=str)
def test_a_redaction_holds_for_a_run_that_has_not_ended(deploy, model, first):
    say(bot := deploy(first, says("B"), says("A"), concurrency="parallel"), MINE, "Hi")
    advance(bot, 100)
    assert "I am" in str(model.requests[2]) and ADDRESS not in str(model.requests)


@redacting
@pytest.mark.backends(*backends.ALL)
def test_a_redaction_holds_beside_a_parallel_turn(deploy, shop, model):
    @shop.tool
    async def look_up(order: int):
        await bot.adispatch(mention("Meanwhile"))

    bot = deploy(calls("look_up", order=1), *map(says, "ABC"), concurrency="parallel")
    say(bot, MINE, "Hi")
    assert "user: Meanwhile" in told(model) and ADDRESS not in str(model.requests)


@redacting
@pytest.mark.parametrize("how", ["edited", "deleted"])
def test_a_redacted_message_follows_its_edit_or_deletion(deploy, model, how):
    say(bot := deploy(says("A"), says("B")), MINE)
    bot.edit_message("c", MINE, "New") if how == "edited" else bot.delete_message("c", MINE)
    say(bot, "Hi")
    assert ("user: New" in told(model)) == (how == "edited")
    assert "I am" not in f"{told(model)} {stored_for(bot)}"


@redacting
def test_a_redaction_in_a_group_names_its_speaker_once(deploy, model):
    bot = deploy(says("A"), says("B"))
    bot.dispatch(mention(MINE, actor="U2")), say(bot, "Hi")
    assert keeps_its_start(model) and told(model)[-3].startswith("user: U2: I am [")


def test_a_blocked_message_fails_at_once_and_is_left_out(shop, model):
    shop.middleware.append(middleware.PIIMiddleware("email", strategy="block"))
    model.script.append(says("A"))
    say(bot := shop.deploy(), MINE, "Hi")
    assert (len(bot.failed()), told(model)) == (1, ["user: Hi"])


def test_a_blocked_text_that_had_no_run_fails_no_later_turn(shop, model):
    shop.middleware.append(middleware.PIIMiddleware("email", strategy="block"))
    model.script += map(says, "ABC")
    say(bot := shop.deploy(), "a"), bot.edit_message("c", "a", MINE), say(bot, "b", "c")
    assert (bot.failed(), told(model)[-1]) == ([], "user: c")
    assert ADDRESS not in str(model.requests)


@pytest.mark.parametrize("how", ["prompt", "burst"])
def test_a_blocked_message_of_no_user_fails_its_turn(shop, model, how):
    shop.middleware.append(middleware.PIIMiddleware("email", strategy="block"))
    shop.make_bot = partial(shop.make_bot, debounce=5, identify_user=lambda *a, **k: None)
    model.script += [says("A")]
    bot = shop.deploy(**{"prompt": "Be brief."} if how == "prompt" else {})
    say(bot, MINE, *["b"] * (how == "burst")), advance(bot, 100)
    assert ([*map(lines, model.requests)], len(bot.failed())) == ([], 1)


def test_a_blocked_last_text_that_had_no_run_fails_no_timer(shop, model):
    shop.middleware.append(middleware.PIIMiddleware("email", strategy="block"))
    model.script += map(says, "AB")
    bot = shop.deploy()

    @bot.on_timer("t")
    async def timer(thread, event):
        await shop.framework.run(thread, shop.agent(), event)

    say(bot, "a"), bot.take_over("c", "dana"), say(bot, MINE), bot.hand_back("c")
    bot.thread("c").schedule("t", after=1), advance(bot, 100)
    assert (len(bot.failed()), len(model.requests)) == (0, 2)


def test_a_blocked_answer_hides_no_earlier_text_that_is_allowed(shop, model):
    only_output = {"apply_to_input": False, "apply_to_output": True}
    shop.middleware.append(middleware.PIIMiddleware("email", strategy="block", **only_output))
    model.script += map(says, ("A", ADDRESS, "C"))
    say(bot := shop.deploy(), MINE, "b", "c")
    assert (len(bot.failed()), told(model)[0]) == (1, f"user: {MINE}")


@pytest.mark.parametrize("layer", ["redacts all"])
@pytest.mark.parametrize("change", ["an edit", "a deletion"])
def test_what_changes_before_a_retry_is_redacted_too(deploy, shop, model, change):
    say(bot := deploy(says("A"), 529, says("B")), MINE, "b")
    bot.edit_message("c", "b", MINE) if change == "an edit" else bot.delete_message("c", "First")
    advance(bot, 100)
    assert shop.posted[-1].text == "B" and ADDRESS not in str(model.requests)
    assert ("user: b" in told(model)) == (change == "a deletion")


def test_a_bursts_files_stay_redacted_after_an_approval(shop, model, monkeypatch):
    @middleware.before_agent
    def redact(state, runtime):
        files = (each for each in state["messages"] if ADDRESS in each.text)
        return {"messages": [each.model_copy(update={"content": "A file"}) for each in files]}

    monkeypatch.setattr(Thread, "download", lambda _, file, limit: MINE.encode())
    shop.middleware.append(redact)
    shop.make_bot = partial(shop.make_bot, debounce=5)
    model.script += [calls("refund", order=1, note=""), says("Done")]
    bot = shop.deploy()
    for text in "ab":
        bot.dispatch(replace(mention(text), files=(File(name="a.txt", reference="r"),)))
    advance(bot, 100), approve(bot, shop.posted[0])
    assert told(model).count("user: A file") == 2 and ADDRESS not in str(model.requests)


def test_a_text_that_is_blocked_since_a_failure_does_not_fail_its_retry(shop, model):
    shop.middleware.append(middleware.PIIMiddleware("email", strategy="block"))
    model.script += [says("A"), 529, says("B")]
    say(bot := shop.deploy(), "a", "b"), bot.edit_message("c", "a", MINE)
    advance(bot, 100)
    assert (bot.failed(), shop.posted[-1].text) == ([], "B") and ADDRESS not in str(model.requests)


def test_a_retry_redacts_the_remark_that_names_the_first_speaker(shop, model):
    shop.middleware.append(middleware.PIIMiddleware("email"))
    model.script += [says("A"), says("B"), 529, says("C")]
    say(bot := shop.deploy(), "a", actor="U0"), say(bot, "b", actor=ADDRESS), say(bot, "c")
    assert ADDRESS not in str(model.requests)
    bot.delete_message("c", "a"), advance(bot, 100)
    assert shop.posted[-1].text == "C" and ADDRESS not in str(model.requests)


def test_a_retry_gives_no_quote_of_a_deleted_message(shop, model):
    shop.middleware.append(middleware.PIIMiddleware("email"))
    shop.make_bot = partial(shop.make_bot, debounce=5)
    model.script += [529, says("A")]
    bot = shop.deploy()
    for text in "ab":
        bot.dispatch(replace(mention(text), quote=mention(f"quote-{text} {ADDRESS}")))
    advance(bot, 6)
    assert len(model.requests) == 1
    bot.delete_message("c", "a"), advance(bot, 100)
    assert len(model.requests) == 2
    assert "quote-b" in str(told(model)) and "quote-a" not in str(told(model))


def test_the_short_try_redacts_an_earlier_files_name(shop, model, with_file):
    shop.middleware.append(middleware.PIIMiddleware("email"))
    model.script += [says("r")] * 10
    say(bot := shop.deploy(), "First", *(f"m{n}" for n in range(7)))
    bot.dispatch(with_file("f", f"{ADDRESS} .txt"))
    assert ADDRESS not in str(model.requests)
    model.refuses = lambda text: "First" in text
    say(bot, "Last")
    assert not bot.failed() and ADDRESS not in str(model.requests)


def test_the_short_try_redacts_a_prompt(shop, model):
    shop.middleware.append(middleware.PIIMiddleware("email"))
    model.script += [400, says("A")]
    say(shop.deploy(prompt=[{"type": "text", "text": MINE}]), "a")
    assert len(model.requests) == 2 and ADDRESS not in str(model.requests)


def test_a_redacted_prompt_reaches_the_model_in_every_turn(shop, model):
    shop.middleware.append(middleware.PIIMiddleware("email"))
    model.script += map(says, "ABCD")
    say(shop.deploy(prompt=MINE), *"abcd")
    assert [lines(each)[-1] for each in model.requests] == ["user: I am [REDACTED_EMAIL]"] * 4


def test_a_blocked_file_that_had_no_run_fails_no_later_turn(shop, model, with_file, monkeypatch):
    shop.middleware.append(middleware.PIIMiddleware("email", strategy="block"))
    model.script += map(says, "ABC")
    bot = shop.deploy()
    with monkeypatch.context() as patch:
        patch.setattr(Thread, "download", lambda *_, **__: 1 / 0)
        bot.dispatch(with_file("a", reference=MINE)), advance(bot, 1000)
    bot.discard(bot.failed()[0].turn_id), say(bot, "b", "c", "d")
    assert (bot.failed(), told(model)[-1]) == ([], "user: d") and ADDRESS not in str(model.requests)


def test_a_retry_hashes_no_text_twice(shop, model):
    shop.middleware.append(middleware.PIIMiddleware("id", detector="[0-9a-f]{8}", strategy="hash"))
    model.script += [says("A"), 529, says("B"), says("C")]
    say(bot := shop.deploy(), "I am 12345678", "b"), advance(bot, 100), say(bot, "c")
    assert len({lines(each)[0] for each in model.requests}) == 1


def test_a_redacted_name_is_not_added_again(shop, model):
    shop.middleware.append(LAYERS["redacts all"])
    model.script += map(says, "ABCD")
    say(bot := shop.deploy(), "a", actor=ADDRESS), say(bot, *"bcd", actor="b@example.com")
    assert keeps_its_start(model) and "@" not in str(told(model))


@pytest.mark.parametrize("pause", [529, calls("refund", order=1, note="")], ids=["retry", "click"])
def test_a_replay_undoes_no_redaction(shop, model, pause):
    shop.middleware += [LAYERS["sums up"], LAYERS["redacts the last"]]
    model.script += [says("Hello"), pause, says("A"), says("B")]
    say(bot := shop.deploy(), "First", MINE)
    advance(bot, 100) or approve(bot, shop.posted[-1]), say(bot, "Hi")
    assert "user: I am [hidden]" in told(model) and ADDRESS not in str(model.requests)


def test_a_quote_stays_redacted_in_the_short_second_try(shop, model):
    shop.middleware.append(LAYERS["redacts all"])
    model.script += [says(f"r{n}") for n in range(10)]
    say(bot := shop.deploy(), "First", *(f"m{n}" for n in range(8)))
    model.refuses = lambda text: "First" in text
    bot.dispatch(replace(mention("What?"), quote=mention(MINE + " x" * 4000, id="q")))
    assert not bot.failed() and ADDRESS not in str(model.requests)


def test_a_change_to_a_message_that_the_graph_has_added_is_kept(shop, model):
    @middleware.before_agent
    def note(state, runtime):
        old = next((each.text for each in state["messages"] if each.id == "notes"), "Notes:")
        return {"messages": [HumanMessage(f"{old} {state['messages'][-1].text}", id="notes")]}

    shop.middleware.append(note)
    model.script += map(says, "ABCD")
    say(shop.deploy(), *"abcd")
    assert "user: Notes: a b c d" in told(model)


def test_a_redacted_result_is_told_as_such(shop, model):
    @shop.tool
    async def look_up(order: int):
        return f"Sent to {ADDRESS}"

    shop.middleware.append(middleware.before_model(redact_last))
    model.script += [calls("look_up", order=1), says("A"), says("B")]
    say(shop.deploy(), "Where?", "Hi")
    assert "result: Sent to [hidden]" in told(model) and ADDRESS not in str(model.requests)


@redacting
def test_an_approval_after_a_redaction_keeps_no_quote_and_hears_what_follows(deploy, shop, model):
    bot = deploy(calls("refund", order=1, note=""), says("A"), says("Done"))
    bot.dispatch(replace(mention(MINE), quote=mention("Wo ist es?", actor="U2")))
    assert "Wo ist es?" not in stored_for(bot)
    say(bot, "Meanwhile"), approve(bot, shop.posted[1])
    assert "user: Meanwhile" in told(model) and "Wo ist es?" not in str(told(model))
    assert ADDRESS not in str(model.requests)


@redacting
def test_the_short_second_try_is_short_and_redacted(deploy, model):
    say(bot := deploy(*(says(f"r{n}") for n in range(9))), *(f"m{n}" for n in range(8)))
    model.refuses = lambda text: "First" in text
    say(bot, MINE)
    assert not bot.failed() and ADDRESS not in str(model.requests)


@redacting
def test_a_window_that_moves_during_an_approval_brings_no_old_call_back(deploy, shop, model):
    script = [calls("look_up", order=1), says("A"), calls("refund", order=1, note="")]
    bot = deploy(*script, *(says(f"r{n}") for n in range(9)), history=2)
    say(bot, "Where?", MINE, *(f"m{n}" for n in range(7)))
    approve(bot, shop.posted[2]), say(bot, "Hi")
    assert "call look_up" not in told(model)


# What a rewrite has left as it was


def test_it_is_not_copied_and_so_does_not_outlive_its_entry(deploy, model):
    bot = deploy(says("A"), says("B"), says("C"), kept=TranscriptsConfig(max_per_user=7))
    say(bot, "my secret", MINE)
    assert stored_for(bot).count("my secret") == 1
    model.script += map(says, "DEF")
    say(bot, "a", "b", "c")
    assert "my secret" not in f"{told(model)} {stored_for(bot)}"


def test_a_second_speaker_is_named(deploy, model):
    say(bot := deploy(says("A"), says("B")), MINE)
    bot.dispatch(mention("Cancel my order", actor="U2"))
    assert told(model)[-1] == "user: U2: Cancel my order"


def test_a_message_that_is_discarded_later_is_not_acted_on(deploy, model):
    say(bot := deploy(401, says("A"), says("B")), "Cancel my order", MINE)
    bot.discard(bot.failed()[0].turn_id), say(bot, "Hi")
    assert "was cancelled" in str(told(model))


def test_an_approval_that_is_replaced_later_no_longer_waits(deploy, shop, model):
    refunds = [calls("refund", order=number, note="") for number in (1, 2)]
    bot = deploy(refunds[0], says("A"), refunds[1], says("Paid"), says("B"))
    say(bot, "Refund", MINE, "No, order 2"), approve(bot, shop.posted[-1]), say(bot, "Hi")
    assert "withdrawn" in str(told(model)) and "waits for" not in str(told(model))


def test_a_paused_run_is_told_its_calls_once(deploy, shop, model):
    @middleware.before_model
    def confirm(state, runtime):
        if state["messages"][-1].type == "tool":
            interrupt("Go on?")

    shop.middleware.append(confirm)
    bot = deploy(calls("look_up", order=1), says("A"), says("Done"), says("B"))
    say(bot, "Where?", MINE), approve(bot, shop.posted[1]), say(bot, "Hi")
    assert [lines(each).count("call look_up") for each in model.requests[-2:]] == [1, 1]


def test_a_picture_comes_again(deploy, model, monkeypatch):
    monkeypatch.setattr(Thread, "download", lambda _, file, limit: PIXELS)
    photo = File(name="a.png", media_type="image/png", reference="r", size=10)
    bot = deploy(says("A"), says("B"))
    bot.dispatch(replace(mention(MINE), files=(photo,))), say(bot, "Which colour?")
    assert "data:image/png" in str(told(model)) and "not attached" not in str(told(model))


def test_what_a_tool_has_appended_is_told(deploy, shop, model):
    @shop.tool
    async def look_up(order: int):
        await shop.thread.transcript.aappend("Your code is 777")

    say(deploy(calls("look_up", order=1), says("A"), says("B")), MINE, "Hi")
    assert "assistant: Your code is 777" in told(model)


def test_a_retried_turn_sees_an_earlier_turns_late_answer(shop, model, layer):
    shop.middleware.append(LAYERS[layer])
    model.script += [401, says("X"), says("B"), 401, says("Late"), says("C")]
    say(bot := shop.deploy(), "a", "x", MINE, "c")
    assert bot.retry_failed() == 2 and "assistant: Late" in told(model)


# Summaries


@pytest.mark.backends(*backends.ALL)
@pytest.mark.parametrize("layer", ["sums up"])
def test_a_summary_of_the_start_holds_beside_a_parallel_turn(deploy, shop, model):
    @shop.tool
    async def look_up(order: int):
        await bot.adispatch(mention("Meanwhile"))
        return "Sent"

    bot = deploy(calls("look_up", order=1), *map(says, "ABC"), concurrency="parallel")
    say(bot, MINE, "Hi")
    assert told(model) == [
        *("user: A summary", f"user: {MINE}", "call look_up", "result: Sent"),
        *("user: Meanwhile", "assistant: A", "assistant: B", "user: Hi"),
    ]


@pytest.mark.parametrize("kept", [1, 2])
def test_a_group_keeps_its_names_after_a_summary(shop, model, kept):
    terms = {"trigger": ("messages", 8), "keep": ("messages", kept)}
    shop.middleware.append(middleware.SummarizationMiddleware(chat_model(), **terms))
    bot = shop.deploy()
    model.script += [says("r")] * 9
    for text, actor in zip("abcde", ("U1", "U2", "U1", "U1", "U2"), strict=True):
        bot.dispatch(mention(text, actor=actor))
    assert "summary" in told(model)[0] and told(model)[-1] == "user: U2: e"


def test_a_bursts_files_stand_before_their_own_words(shop, model, with_file):
    shop.make_bot = partial(shop.make_bot, debounce=5)
    model.script += map(says, "AB")
    bot = shop.deploy()
    for text in "ab":
        bot.dispatch(with_file(text, f"{text}.txt"))
    advance(bot, 100), say(bot, "c"), advance(bot, 100)
    assert keeps_its_start(model)


def summing_up_bursts(shop, model, trigger, keep):
    """Gives a bot that merges bursts and sums up at so many messages, after a first exchange."""
    terms = {"trigger": ("messages", trigger), "keep": ("messages", keep)}
    shop.middleware.append(middleware.SummarizationMiddleware(chat_model(), **terms))
    shop.make_bot = partial(shop.make_bot, debounce=5)
    model.script += map(says, ("Hello", "Sum", "A", "B", "C"))
    say(bot := shop.deploy(), "First"), advance(bot, 100)
    return bot


def test_a_summary_that_keeps_a_bursts_file_does_not_lose_it(shop, model, with_file):
    bot = summing_up_bursts(shop, model, trigger=6, keep=4)
    for text in "ab":
        bot.dispatch(with_file(text, f"{text}.txt"))
    advance(bot, 100)
    assert "a.txt" in str(told(model)) and "a.txt" not in str(model.requests[1])
    say(bot, "c"), advance(bot, 100)
    assert "a.txt" in str(model.requests[3:])


def test_a_summary_does_not_lose_a_file_sent_just_before_its_words(shop, model, with_file):
    bot = summing_up_bursts(shop, model, trigger=4, keep=2)
    bot.dispatch(with_file("", "a.txt")), say(bot, "b"), advance(bot, 100)
    assert "a.txt" in str(told(model)) and "a.txt" not in str(model.requests[1])
    shop.middleware.clear()
    say(bot, "c"), advance(bot, 100)
    assert "a.txt" in str(told(model))


def test_a_blank_text_in_a_burst_does_not_move_a_file(shop, model, with_file):
    shop.make_bot = partial(shop.make_bot, debounce=5)
    model.script += map(says, "AB")
    bot = shop.deploy()
    bot.dispatch(with_file(" ", "x.txt")), say(bot, "a")
    bot.dispatch(with_file("b", "b.txt")), advance(bot, 100)
    at = next(n for n, each in enumerate(told(model)) if "b.txt" in each)
    assert told(model)[at + 1] == "user: b"


def test_words_that_the_handler_has_appended_are_told_once(shop, make_bot, model):
    bot = make_bot(transcripts=TranscriptsConfig())

    @bot.on_message
    async def answer(thread, message):
        words = "Refund 4"  # As from a voice note.
        await thread.transcript.aappend(words, "user")
        await shop.framework.run(thread, shop.agent(), replace(message, text=words, files=()))

    model.script += [says("A")]
    bot.dispatch(replace(mention("", id="1"), files=(File(name="a.ogg", reference="r"),)))
    assert lines(model.requests[-1]) == ["user: Refund 4"]


def test_a_blank_caption_after_words_leaves_the_words_last(shop, model, with_file):
    shop.make_bot = partial(shop.make_bot, debounce=5)
    model.script.append(says("A"))
    say(bot := shop.deploy(), "words"), bot.dispatch(with_file(" ")), advance(bot, 100)
    assert told(model)[-1] == "user: words"


def test_a_summary_of_all_tells_the_next_speaker_apart(shop, model):
    @middleware.before_agent
    def sum_up(state, runtime):
        if state["messages"][-1].text == "a":
            return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), HumanMessage("A summary")]}
        return None

    shop.middleware.append(sum_up)
    model.script += [says("A"), says("B")]
    say(bot := shop.deploy(), "a"), bot.dispatch(mention("b", actor="U2"))
    assert (told(model)[0], told(model)[-1]) == ("user: A summary", "user: U2: b")


def test_the_messages_after_a_summary_keep_their_names(shop, model):
    shop.middleware.append(middleware.before_agent(summing("c")))
    model.script += map(says, "ABCD")
    say(bot := shop.deploy(), "a"), say(bot, *"bcd", actor="U2")
    assert keeps_its_start(model) and "user: U2: b" in told(model)


def test_a_summary_after_an_approval_hides_none_of_the_runs_calls(shop, model):
    shop.middleware.append(middleware.before_model(summing("paid", "Meanwhile")))
    model.script += [says("Hello"), calls("look_up", order=1), calls("refund", order=1, note="")]
    model.script += map(says, "ABC")
    say(bot := shop.deploy(), "First", "Refund", "Meanwhile")
    approve(bot, shop.posted[1]), say(bot, "Hi")
    assert "user: A summary" in lines(model.requests[-2]) and "call look_up" in told(model)


def test_a_summary_holds_after_a_short_second_try(shop, model):
    shop.middleware.append(middleware.before_agent(summing("Sum up", "m7")))
    model.script += [says(f"r{n}") for n in range(12)]
    say(bot := shop.deploy(), "First", *(f"m{n}" for n in range(8)))
    model.refuses = lambda text: "First" in text
    say(bot, "Short", "Sum up", "Hi")
    assert told(model)[0] == "user: A summary"


def test_the_messages_that_a_summary_has_kept_do_not_push_it_out_of_the_window(shop, model):
    shop.middleware.append(middleware.before_agent(summing("m7")))
    model.script += [says(f"r{n}") for n in range(16)]
    say(shop.deploy(history=6), *(f"m{n}" for n in range(16)))
    assert told(model)[0] == "user: A summary"

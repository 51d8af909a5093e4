import re

import pytest

from chat_state.exceptions import ChatStateError, InvalidValue, QueueFull
from chat_state.testing.helpers import outlast
from tests.support.backends import SHARED
from tests.support.events import click, mention


@pytest.fixture
def actions():
    return []


@pytest.fixture
def make_bot(make_channel, actions):
    def make(**options):
        channel = make_channel(**options)
        channel.on_action("refund")(lambda thread, action: actions.append(action))
        return channel

    return make


def ask(channel, data=42, **terms):
    """An approval made in a turn of U1's."""
    tokens = {}
    channel.on_mention(
        lambda thread, _: tokens.update(
            thread.approval("refund", data, choices=["approve", "deny"], **terms)
        )
    )
    channel.dispatch(mention())
    return tokens


def test_an_approval_survives_a_deploy_and_is_decided_once(make_bot, actions):
    data = {"note": "\0\ufdd00041" * 5000}
    tokens = ask(make_bot(), data)
    assert all(re.fullmatch(r"[\w-]{20,24}", token, re.ASCII) for token in tokens.values())
    bot, first = make_bot(), click(tokens["deny"], data={"ts": 1})
    events = [first, first, click(tokens["deny"]), click(tokens["approve"])]
    outcomes = [bot.dispatch(event) for event in events]
    assert outcomes == ["handled", "duplicate", "already_decided", "already_decided"]
    assert [tuple(vars(action).values()) for action in actions] == [
        ("refund", data, "deny", "U1", first, False)
    ]
    [kept] = bot.export_user("web:U1")["actions"]
    assert (kept["choice"], kept["decided_by"], bool(kept["decided_at"])) == ("deny", "U1", True)


def test_a_callback_can_be_clicked_again(make_bot, actions):
    bot = make_bot()
    token = bot.thread("c").callback("refund", [1], allowed="anyone")
    assert [bot.dispatch(click(token, actor=actor)) for actor in ("U1", None)] == ["handled"] * 2
    assert [(action.choice, action.data) for action in actions] == [(None, [1])] * 2


def test_a_click_by_a_stranger_or_from_elsewhere_uses_nothing_up(make_bot, make_channel):
    bot = make_bot()
    token = ask(bot, allowed=["boss", 7])["approve"]
    for wrong in ({"actor": "U1"}, {"actor": None}, {"conversation": "d"}, {"platform": "slack"}):
        assert bot.dispatch(click(token, **{"id": "k", "actor": "boss"} | wrong)) == "forbidden"
    assert make_channel("other").dispatch(click(token, id="k", actor="boss")) == "forbidden"
    assert bot.dispatch(click(token, id="k", actor=7)) == "handled"
    assert bot.dispatch(click(token, actor="U1")) == "forbidden"


def test_by_default_only_the_turns_actor_may_click(make_bot):
    bot = make_bot()
    token = ask(bot)["approve"]
    assert [bot.dispatch(click(token, actor=a)) for a in ("U2", "U1")] == ["forbidden", "handled"]


def test_an_unknown_altered_or_old_token_is_expired(make_bot, store):
    bot = make_bot()
    token = ask(bot)["approve"]
    old = make_bot(action_retention=0.05).thread("c").callback("refund", 1, allowed="anyone")
    outlast(store)
    for wrong in ("\0?", token[:-1], token.swapcase(), token[:15] + "A" * 9, old):
        assert bot.dispatch(click(wrong)) == "expired"
    assert [store.cleanup_expired(dry_run=dry)["actions"] for dry in (True, False, False)] == [
        1,
        1,
        0,
    ]
    assert bot.dispatch(click(token)) == "handled"


@pytest.mark.backends("memory")
@pytest.mark.parametrize(
    "terms",
    [
        {"allowed": None},
        {"allowed": "U1"},
        {"allowed": []},
        {"choices": "yes"},
        {"choices": []},
        {"choices": ["a", "a"]},
        {"data": {1}},
    ],
)
def test_bad_terms_are_refused(make_bot, terms):
    good = {"data": 1, "choices": ["yes"], "allowed": ["U1"]}
    with pytest.raises(InvalidValue):
        make_bot().thread("c").approval("refund", **good | terms)


def test_a_click_queues_and_a_full_queue_leaves_it_undecided(make_bot, gate, actions):
    bot = make_bot(concurrency="serial", max_pending=1)
    first, second = (
        bot.thread("c").approval("refund", n, choices=["yes"], allowed=["U1"])["yes"]
        for n in (1, 2)
    )
    bot.on_message(lambda thread, message: gate.wait())
    with gate.holding(bot, mention()):
        assert [bot.dispatch(click(first)) for _ in range(2)] == ["queued", "already_decided"]
        with pytest.raises(QueueFull):
            bot.dispatch(click(second))
        assert actions == []
    assert bot.dispatch(click(second)) == "handled"
    assert [action.data for action in actions] == [1, 2]


def test_a_click_whose_handler_is_gone_fails_and_is_not_lost(make_bot, make_channel, actions):
    event = click(ask(make_bot())["approve"])
    deployed = make_channel()
    with pytest.raises(ChatStateError, match=r"no on_action\('refund'\) handler"):
        deployed.dispatch(event)
    assert deployed.failed()[0].event == event
    assert make_bot().dispatch(event) == "handled"
    assert [action.choice for action in actions] == ["approve"]


@pytest.mark.backends(*SHARED)
def test_eight_processes_click_and_one_decides(make_channel, children, tape):
    channel = make_channel()
    channel.on_action("refund")(lambda thread, action: tape.add("ran", action.data))
    approvals = [
        channel.thread(f"c{n}").approval("refund", n, choices=["approve", "deny"], allowed="anyone")
        for n in range(10)
    ]

    def press(number, barrier):
        choice = "approve" if number % 2 else "deny"
        return [
            barrier.wait() >= 0 and channel.dispatch(click(tokens[choice], conversation=f"c{n}"))
            for n, tokens in enumerate(approvals)
        ]

    for outcomes in zip(*children.race(8, press), strict=True):
        assert sorted(outcomes) == ["already_decided"] * 7 + ["handled"]
    assert sorted(tape.read("ran")) == [[n] for n in range(10)]

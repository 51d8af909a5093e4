import tracemalloc
from itertools import count

import pytest
from django.core.checks import run_checks
from django.core.management import CommandError, call_command

from chat_state import Retry, TranscriptsConfig
from chat_state.exceptions import MissingKey, StateConflict
from chat_state.runtime.upkeep import rotation
from chat_state.stores import codec
from chat_state.stores.ids import digest
from chat_state.testing import advance
from tests.support.events import click, mention, texts
from tests.support.processes import die


@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.backends("postgres", "redis", "memory")
def test_without_its_key_a_turn_waits(make_bot, use_keys, new_key, is_wrong):
    use_keys(key := new_key())
    bot, ran = make_bot(debounce=5, retry=Retry(attempts=1)), []
    bot.on_message(lambda thread, message: ran.append(message.text))
    bot.on_action("pay")(lambda thread, action: ran.append(action.data))
    token = bot.thread("other").callback("pay", "paid", allowed="anyone")
    bot.dispatch(mention())
    use_keys(*[new_key()] * is_wrong)
    advance(bot, 20)
    with pytest.raises(MissingKey, match="CHAT_STATE_ENCRYPTION_KEYS"):
        bot.dispatch(click(token, conversation="other"))
    assert (ran, bot.failed()) == ([], [])
    use_keys(key)
    advance(bot, 5), bot.dispatch(click(token, conversation="other"))
    assert ran == ["hi", "paid"]


def test_without_its_key_nothing_is_missing_or_destroyed(store, use_keys, new_key):
    use_keys(key := new_key())
    store.set("k", 1), store.list_append("k", 2), store.enqueue("k", 3), store.enqueue("k", 4)
    use_keys(new_key())
    for read in (store.get, store.consume, store.list_range, store.dequeue):
        with pytest.raises(MissingKey):
            read("k")
    use_keys(key)
    found = store.consume("k"), store.list_range("k"), store.dequeue("k"), store.dequeue("k")
    assert found == (1, [2], 3, 4)


@pytest.mark.parametrize("count", [1, 3])
def test_an_item_that_no_key_opens_stays_in_front_of_those_that_come_meanwhile(
    store, use_keys, new_key, monkeypatch, count
):
    def pop_beside_a_producer(key):
        item = pop(key)
        monkeypatch.undo()
        store.enqueue(key, "later")
        return item

    use_keys(key := new_key())
    for number in range(count):
        store.enqueue("k", number)
    use_keys(other := new_key())
    pop = store.storage.sequences.pop
    monkeypatch.setattr(store.storage.sequences, "pop", pop_beside_a_producer)
    with pytest.raises(MissingKey):
        store.dequeue("k")
    use_keys(key, other)
    assert [store.dequeue("k") for _ in range(count + 2)] == [*range(count), "later", None]


@pytest.mark.backends("sqlite", "redis", "memory")
@pytest.mark.parametrize("is_on", [False, True])
def test_what_only_looks_encrypted_comes_back_as_it_is(make_channel, use_keys, new_key, is_on):
    use_keys(*[new_key()] * is_on)
    bot = make_channel(transcripts=TranscriptsConfig())
    bot.on_message(lambda thread, message: thread.set_state(message.data))
    value, text = {"chat_state:encrypted": "abc"}, '{"chat_state:encrypted":"abc"}'
    bot.dispatch(mention(text, data=value)), bot.store.set("k", value)
    assert (bot.thread("c").state(), bot.store.get("k")) == (value, value)
    assert texts(bot.transcripts.list("web:U1")) == [text]


def test_altered_content_is_refused(use_keys, new_key):
    use_keys(new_key())
    stored = codec.to_stored("pay 1", "here")
    with pytest.raises(MissingKey, match="altered"):
        codec.from_stored(stored[:60] + ("A" if stored[60] != "A" else "B") + stored[61:], "here")


@pytest.mark.parametrize("keys", ["one key", ["too short"], [5], "", None, {"A" * 43 + "="}])
def test_a_malformed_key_is_refused_and_not_shown(settings, new_key, keys):
    settings.CHAT_STATE_ENCRYPTION_KEYS = keys
    [error] = [each for each in run_checks() if each.id == "chat_state.E009"]
    assert "CHAT_STATE_ENCRYPTION_KEYS" in error.msg and "too short" not in error.msg


def test_the_command_needs_a_key():
    with pytest.raises(CommandError, match="no key"):
        call_command("encrypt_chat_state")


@pytest.mark.backends("postgres", "redis")
@pytest.mark.parametrize("size", [300, pytest.param(100_000, marks=pytest.mark.volume)])
@pytest.mark.timeout(1200)
def test_rotation_across_a_kill_and_beside_traffic(store, children, use_keys, new_key, size):
    use_keys(old := new_key())
    for number in range(size):
        store.set(f"k{number}", number)
    use_keys(new := new_key(), old)

    def rotate(dies_at=None):
        seen = count(1)

        def change(stored, place):
            return die() if next(seen) == dies_at else codec.with_newest_key(stored, place)

        tracemalloc.start()
        return sum(store.rewrite_values(change)), tracemalloc.get_traced_memory()[1]

    assert children.fork(lambda: rotate(size // 2)).was_killed()
    rotating = children.fork(rotate)
    for number in range(0, size, 3):
        store.set(f"k{number}", -number)
    rotated, most_bytes = rotating.result()
    print(f"The second run rotated {rotated} values, in {most_bytes} bytes.")
    assert rotated <= size // 2 + 1 and most_bytes < 4 * 2**20
    use_keys(new)
    assert all(store.get(f"k{n}") == (n if n % 3 else -n) for n in range(size))


def test_a_state_cannot_be_found_by_guessing(make_channel, raw, use_keys, new_key):
    bot = make_channel()
    bot.thread("before").set_state({"code": 1234})
    use_keys(new_key())
    bot.thread("after").set_state({"code": 1234})
    call_command("encrypt_chat_state", verbosity=0)
    assert digest(codec.encode({"code": 1234})) not in raw()


def test_a_new_key_between_a_read_and_a_write_is_no_conflict(make_channel, use_keys, new_key):
    use_keys(old := new_key())
    bot = make_channel()
    bot.thread("c").set_state(1)

    @bot.on_message
    def answer(thread, message):
        before = thread.state()
        use_keys(new_key(), old)
        assert rotation.rotate(bot.store).rewritten
        thread.set_state(before + 1)
        bot.thread("c").set_state(7)
        with pytest.raises(StateConflict):
            thread.set_state(3)

    assert (bot.dispatch(mention()), bot.thread("c").state()) == ("handled", 7)

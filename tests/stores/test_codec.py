from enum import Enum

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from chat_state.exceptions import InvalidValue
from chat_state.fields import escape, unescape
from chat_state.stores.codec import MAX_BYTES, decode, encode
from chat_state.stores.ids import digest

tricky = st.text(st.sampled_from('\0\ufdd0\ud800\\"0df8u\U0001f600'))


@seed(1)
@given(tricky)
def test_text_survives_the_codec_and_the_columns(text):
    for stored, read in ((encode(text), decode), (escape(text), unescape)):
        assert b"\0" not in stored.encode()
        assert read(stored) == text


def test_the_limit_is_in_utf8_bytes():
    assert decode(encode("\u044f" * (MAX_BYTES // 2 - 1)))
    with pytest.raises(InvalidValue, match="8 MiB"):
        encode("\u044f" * (MAX_BYTES // 2))


def test_a_cycle_and_a_value_that_unfolds_to_terabytes_are_refused():
    cycle, bomb = [], ["x"]
    cycle.append(cycle)
    for _ in range(60):
        bomb = [bomb, bomb]
    for value in (cycle, bomb):
        with pytest.raises(InvalidValue):
            encode(value)


def test_digests_keep_their_parts_apart():
    assert digest("a", "b:c") != digest("a:b", "c")


def test_an_enum_key_means_its_value(store):
    Name = Enum("Name", {"A": "a"}, type=str)
    store.set(Name.A, 1)
    assert store.get("a") == 1


def test_large_integers_are_refused_before_they_are_written_out(monkeypatch):
    monkeypatch.setattr("chat_state.stores.codec.dump", None)
    with pytest.raises(InvalidValue, match="8 MiB"):
        encode([10**4000] * 1_000_000)

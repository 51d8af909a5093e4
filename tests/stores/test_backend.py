"""One suite for ``Backend``: each store's answers are those of a dict."""

import random

import pytest

from chat_state.stores.backend import (
    ID,
    Add,
    Applied,
    Count,
    Delete,
    Get,
    Has,
    Lacks,
    Patch,
    Put,
    Range,
    Refused,
)
from chat_state.stores.ids import digest
from chat_state.stores.kinds import ACTION, ALLOWED_ACTOR, ENTRY
from chat_state.stores.records import AllowedActor, Entry, Scope, StoredAction


@pytest.fixture
def records(store, monkeypatch):
    monkeypatch.setattr("chat_state.stores.defaults.ranking.NODE_SIZE", 4)
    return store.storage.backend


@pytest.fixture
def conversation(store):
    return Scope.of(store.key_prefix, "bot").conversation("c")


def action(conversation, name, **fields):
    return StoredAction(conversation, digest(conversation.id, name), name, "{}", "", **fields)


@pytest.mark.parametrize("seed", range(2))
def test_any_writes_read_back_in_any_pages_as_a_model_says(records, conversation, seed):
    """Few times, so that they tie."""
    rng, model = random.Random(seed), {}
    for _ in range(30):
        writes, counts = [], []
        for name in rng.sample(range(40), rng.randrange(1, 12)):
            new = action(conversation, str(name), expires_at=float(rng.randrange(4)))
            where = (("expires_at", rng.choice(["<=", ">", "="]), 2.0),)
            old, verb = model.get(new.id), rng.choice(["put", "put", "patch", "delete"])
            fits = (
                old
                and {"<=": old.expires_at <= 2, ">": old.expires_at > 2, "=": old.expires_at == 2}[
                    where[0][1]
                ]
            )
            counts.append(int(verb == "put" or bool(fits)))
            if verb == "put":
                writes.append(Put(ACTION, ACTION.row(new)))
            elif verb == "patch":
                writes.append(Patch(ACTION, [new.id], {"expires_at": new.expires_at}, where=where))
            else:
                writes.append(Delete(ACTION, [new.id], where))
            if counts[-1]:
                model.pop(new.id) if verb == "delete" else model.update({new.id: new})
        assert [*records.apply(*writes)] == counts

        start, stop, down = rng.choice([None, 1]), rng.choice([None, 2]), rng.random() < 0.5
        query = Range(
            ACTION["expiry"], (), ACTION.fields, rng.randrange(1, 9), start, stop, (), down
        )
        within = (a for a in model.values() if (start or 0) <= a.expires_at <= (stop or 9))
        expected = sorted(within, key=lambda a: (a.expires_at, a.id), reverse=down)
        assert [ACTION.load(row) for page in records.pages(query) for row in page] == expected
        by_id = Range(ACTION["channel"], (conversation.scope,), ID, 7, descending=down)
        assert [row[0] for page in records.pages(by_id) for row in page] == sorted(
            model, reverse=down
        )
        assert records.find(Count(ACTION["channel"], (conversation.scope,)))[0][0] == len(model)
    assert sorted(id_ for page in records.ids(ACTION) for id_ in page) == sorted(model)


@pytest.mark.parametrize("size", [1, 20])
def test_a_refused_write_makes_none_of_its_changes(records, conversation, size):
    records.apply(Put(ACTION, ACTION.row(there := action(conversation, "there", choice="a"))))
    new = [action(conversation, str(number)) for number in range(size)]
    writes = [*(Add(ACTION, ACTION.row(each)) for each in new), Delete(ACTION, [there.id])]
    holds = [Has(ACTION, there.id, (("choice", "=", "a"),)), Lacks(ACTION, new[0].id)]
    for guard in (
        Lacks(ACTION, there.id),
        Has(ACTION, new[0].id),
        Has(ACTION, there.id, (("choice", "=", "b"),)),
    ):
        assert records.write([*holds, guard, Has(ACTION, "")], writes) == Refused(guard)
        assert [*records.records(ACTION["conversation"], conversation.id)] == [there]
    assert isinstance(records.write(holds, writes), Applied)
    assert {*records.records(ACTION["conversation"], conversation.id)} == {*new}


def test_children_go_only_with_a_parent_that_goes(records, conversation):
    actions = [action(conversation, name, choice=name) for name in "ab"]
    children = [AllowedActor(digest(each.id), each.id, "ref") for each in actions]
    records.apply(*(Put(ACTION, ACTION.row(each)) for each in actions))
    records.apply(*(Put(ALLOWED_ACTOR, ALLOWED_ACTOR.row(each)) for each in children))
    records.apply(Delete(ACTION, [each.id for each in actions], (("choice", "=", "a"),)))
    assert records.get(ALLOWED_ACTOR, [each.id for each in children]) == children[1:]


def test_times_are_the_stores_and_a_first_time_stays(records, conversation):
    row = ACTION.row(own := action(conversation, "a"))
    records.apply(Add(ACTION, row, {"created_at": 0.0, "expires_at": 600.0, "decided_at": None}))
    for seconds in (100.0, 300.0):
        records.apply(Patch(ACTION, [own.id], times={"decided_at": seconds}, keeps=("decided_at",)))
    now, [[found]] = records.read(
        [Get(ACTION, [own.id], ("created_at", "expires_at", "decided_at"))]
    )
    assert [*found[:3]] == pytest.approx([now, now + 600, now + 100], abs=50)


@pytest.mark.backends("sqlite", "postgres", "mariadb", "redis", "eleven")
def test_rivals_get_their_own_numbers_and_the_cap_is_exact(store, conversation, children):
    entry = Entry(conversation, "u", conversation.owner_ref("u"), "user", "web", "hi")

    def append(number, barrier):
        barrier.wait()
        for _ in range(15):
            store.storage.transcripts.append(None, entry, None, 10)

    children.race(4, append)
    kept = store.storage.backend.records(ENTRY["user"], entry.user_ref)
    assert [each.position for each in kept] == [*range(50, 60)]

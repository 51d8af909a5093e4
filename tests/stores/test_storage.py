"""One suite for the rules in ``stores/chat``, on every backend."""

import random

import pytest
from django.db import connections

from chat_state.exceptions import LeaseLost
from chat_state.stores.changes import change
from chat_state.stores.chat import upkeep
from chat_state.stores.chat.fences import StepRecorded
from chat_state.stores.chat.threads import new_state
from chat_state.stores.ids import digest
from chat_state.stores.kinds import ACTION
from chat_state.stores.records import (
    AWAITS_SUBSCRIPTION,
    Entry,
    EntryQuery,
    Fence,
    Head,
    Scope,
    Step,
    StoredAction,
    Turn,
)
from chat_state.testing.helpers import outlast
from tests.support.backends import ALL
from tests.support.events import texts

ODD = "\0\ud800\ufdd00041 %s"
BOUND = "postgres, server-side binding"
pytestmark = pytest.mark.backends(*ALL, BOUND)


@pytest.fixture
def backend(backend, monkeypatch):
    """The server infers the parameters' types, which it refuses for some statements."""
    if backend == BOUND:
        if "postgres" not in connections:
            pytest.skip("needs postgres")
        options = {"server_side_binding": True}
        monkeypatch.setitem(connections["postgres"].settings_dict, "OPTIONS", options)
    return backend.partition(",")[0]


@pytest.fixture
def scope(store):
    return Scope.of(store.key_prefix, f"bot {ODD}")


@pytest.fixture
def conversation(scope):
    return scope.conversation(f"c {ODD}")


@pytest.fixture
def turns(store):
    return store.storage.turns


def commit(turns, conversation, due_at=None, **writes):
    snapshot = turns.load(conversation)
    built = change(snapshot, **writes)
    if due_at:
        built = built._replace(head=built.head._replace(due_at=due_at))
    assert turns.commit(snapshot, built)
    return built


def waiting(conversation, name, position=1, **fields):
    fields = {"status": "waiting", "position": position, "ready_at": 1.0} | fields
    return Turn(conversation, digest(conversation.id, name), **fields)


@pytest.fixture
def fence(store, turns, scope, conversation):
    """That of a running turn of the user "u"."""
    lease = {"status": "running", "owner": "me", "ready_at": None, "user_ref": scope.user_ref("u")}
    turn = waiting(conversation, "fenced", lease_until=round(store.now()) + 600, **lease)
    commit(turns, conversation, put=[(None, turn, "{}")])
    return Fence(turn.id, "me")


def with_step(fence, name):
    return fence._replace(step=Step(digest(fence.turn_id, name), f'"{name}"'))


def test_a_conversation_that_was_never_seen(turns, conversation):
    snapshot = turns.load(conversation, digest("turn"), digest("action"))
    assert snapshot[3:] == (Head(), False, False, None, None, None, None)
    assert (turns.find([digest("turn")]), turns.contents(digest("turn"))) == ([], None)


def test_a_commit_needs_the_version_that_was_loaded(turns, conversation):
    for name in ("without a head", "with one"):
        stale = turns.load(conversation)
        commit(turns, conversation)
        turn = waiting(conversation, name)
        assert not turns.commit(stale, change(stale, put=[(None, turn, "{}")]))
        assert turns.find([turn.id]) == []


def random_turn(rng, conversation, name, position):
    """Few due times, so that they tie, and in no relation to the positions."""
    due, users = float(rng.randrange(1, 6)), [digest(conversation.id, "ann"), ""]
    fields = rng.choice(
        [
            {"ready_at": due},
            {"status": AWAITS_SUBSCRIPTION, "ready_at": None},
            {"status": "running", "ready_at": None, "lease_until": due, "owner": ODD},
            {
                "status": "failed",
                "ready_at": None,
                "position": None,
                "error": ODD,
                "needs_operator": True,
            },
        ]
    )
    own = {"position": position, "user_ref": users[len(name) % 2]}
    return waiting(conversation, name, **own | fields)


@pytest.mark.parametrize("seed", range(2))
def test_any_change_to_several_turns_reads_back_as_a_model_says(turns, scope, conversation, seed):
    rng, model, finished, positions = random.Random(seed), {}, set(), iter(range(1, 1000))
    for number in range(25):
        names = rng.sample(sorted(model), min(len(model), rng.randrange(4)))
        gone = [model.pop(name) for name in names if rng.random() < 0.4]
        before = {name: model[name] for name in names if name in model}
        new = [f"{number}.{each}" for each in range(rng.randrange(3))]
        for name in [*before, *new]:
            stays = name in before and before[name].position and rng.random() < 0.5
            position = before[name].position if stays else next(positions)
            model[name] = random_turn(rng, conversation, name, position)
        finished |= {turn.id for turn in gone[:1]}
        built = commit(
            turns,
            conversation,
            put=[(None, model[name], f'"{name}"') for name in new],
            update=[(old, model[name]) for name, old in before.items()],
            finish=[turn._replace(dedup_ttl=600) for turn in gone[:1]],
            forget=gone[1:],
        )

        queue = sorted((t for t in model.values() if t.position), key=lambda t: t.position)
        by_due = sorted((t for t in queue if t.due_at), key=lambda t: (t.due_at, t.id))
        snapshot = turns.load(conversation)
        assert snapshot.head[:4] == built.head[:4]
        assert snapshot.head.unfinished == len(queue)
        assert snapshot.head.waiting == sum(turn.status != "running" for turn in queue)
        assert [snapshot.front, snapshot.soonest] == [next(iter(x), None) for x in (queue, by_due)]
        assert turns.unfinished(conversation) == queue
        assert list(turns.busy(scope)) == turns.due([scope]) == [conversation] * bool(queue)
        assert sorted(turns.failed(scope), key=repr) == sorted(
            (turn for turn in model.values() if turn.status == "failed"), key=repr
        )
        anns = {turn.id for turn in turns.of_user(digest(conversation.id, "ann"))}
        assert anns == {turn.id for turn in model.values() if turn.user_ref}
        for name in new:
            assert turns.load(conversation, model[name].id).turn == model[name]
            assert turns.contents(model[name].id) == (f'"{name}"', {})
        for turn in gone:
            assert turns.load(conversation, turn.id)[5:7] == (turn.id in finished, None)


def test_what_is_due_comes_earliest_first_and_what_is_not_stays_out(store, turns, scope):
    other, times = Scope.of(store.key_prefix, "other"), list(range(1, 151))
    random.Random(1).shuffle(times)
    conversations = {at: (other if at % 3 else scope).conversation(str(at)) for at in times}
    for at, conversation in conversations.items():
        commit(turns, conversation, at, put=[(None, waiting(conversation, "t"), "{}")])
    for at in range(1, 101):
        commit(turns, conversations[at], store.now() + 600)
    assert turns.due([scope, other]) == [conversations[at] for at in range(101, 151)]
    assert turns.due([scope, other], 3) == [conversations[at] for at in (101, 102, 103)]
    assert turns.due([scope], 2) == [conversations[102], conversations[105]]
    assert turns.due([]) == []


def test_a_conversation_with_a_turn_that_is_not_due_keeps_its_head(store, turns, conversation):
    later = round(store.now()) + 600
    turn = waiting(conversation, "t", ready_at=later)
    commit(turns, conversation, later, put=[(None, turn, "{}")])
    outlast(store, 1)
    store.cleanup_expired()
    assert turns.load(conversation).soonest == turn


def test_a_renewal_moves_the_lease_and_leaves_the_head(store, turns, conversation, fence):
    other = waiting(conversation, "other", 2, ready_at=round(store.now()) + 900)
    head = commit(turns, conversation, put=[(None, other, "{}")]).head
    assert turns.load(conversation).soonest.id == fence.turn_id
    turns.renew(fence, 2000)
    snapshot = turns.load(conversation)
    assert (snapshot.head.version, snapshot.soonest) == (head.version, other)
    assert snapshot.front.lease_until == pytest.approx(snapshot.clock + 2000, abs=100)


def test_expired_turns_are_all_listed_even_when_they_tie(store, turns, conversation):
    failed = {"status": "failed", "position": None, "ready_at": None}
    lives = [5.0] * 5 + [store.now() + 600, None]
    added = [waiting(conversation, str(n), expires_at=at, **failed) for n, at in enumerate(lives)]
    commit(turns, conversation, put=[(None, turn, "{}") for turn in added])
    assert sum(turns.sweep(2, dry_run=True)) == sum(turns.sweep(2, dry_run=False)) == 5


@pytest.fixture
def writes(store, scope, conversation):
    storage = store.storage
    action = StoredAction(conversation, digest(conversation.id), "n", "{}", scope.user_ref("u"))
    return [
        lambda fence: storage.turns.renew(fence, 600),
        lambda fence: storage.threads.save_state(fence, conversation, new_state(conversation, "1")),
        lambda fence: storage.threads.save_state(fence, conversation, None),
        lambda fence: storage.threads.set_subscribed(fence, conversation, True),
        lambda fence: storage.threads.set_subscribed(fence, conversation, False),
        lambda fence: storage.actions.add(fence, action, 600),
        lambda fence: storage.transcripts.append(fence, entry(scope, "a"), None, None),
        lambda fence: storage.transcripts.update(fence, entry(scope, "b"), text="c"),
        lambda fence: storage.transcripts.remove(fence, entry(scope, "b")),
    ]


def test_each_write_needs_its_lease_and_records_its_step_once(store, turns, scope, fence, writes):
    for number, write in enumerate(writes):
        stepped = with_step(fence, str(number))
        with pytest.raises(LeaseLost):
            write(stepped._replace(owner="another"))
        write(stepped)
        with pytest.raises(StepRecorded):
            write(stepped)
    assert sorted(turns.contents(fence.turn_id).steps.values()) == [f'"{n}"' for n in range(9)]
    assert texts(store.storage.transcripts.find(EntryQuery(scope, "u"))) == ["a"]
    turns.renew(fence, 0.01)
    outlast(store)
    for write in writes:
        with pytest.raises(LeaseLost):
            write(fence)


@pytest.mark.parametrize("stored", [None, "1"])
@pytest.mark.parametrize("value", [None, "2"])
def test_a_state_is_replaced_only_if_it_is_what_was_seen(store, conversation, fence, stored, value):
    threads = store.storage.threads
    old, new = new_state(conversation, stored), new_state(conversation, value)
    for number, seen in enumerate([None, old, new_state(conversation, "1")]):
        threads.save_state(None, conversation, old)
        stepped, fits = with_step(fence, str(number)), seen is old
        assert threads.swap_state(stepped, conversation, seen, new) == fits
        found = threads.state(conversation)
        assert (found and found._replace(active_at=None)) == (new if fits else old)
        assert (stepped.step.id in store.storage.turns.contents(fence.turn_id).steps) == fits


def test_an_action_is_read_and_decided_with_a_turn(store, turns, scope, conversation):
    ann, bob = scope.user_ref("ann"), scope.user_ref("bob")
    action = StoredAction(conversation, digest(conversation.id), ODD, '{"a":"\ufdd00041"}', ann)
    store.storage.actions.add(None, action, 600)
    loaded = turns.load(conversation, action_id=action.id).action
    assert loaded._replace(created_at=0, expires_at=0) == action
    assert loaded.expires_at - loaded.created_at == pytest.approx(600, abs=1)
    assert [*store.storage.actions.open_in(conversation)] == [loaded]
    decided = loaded._replace(choice=ODD, decided_by=ODD, decider_ref=bob, decided_at=5.0)
    commit(turns, conversation, actions=[decided])
    assert not [*store.storage.actions.open_in(conversation)]
    [theirs] = store.storage.actions.of_user(bob)
    assert theirs[7:] == turns.load(conversation, action_id=action.id).action[7:] == decided[7:]
    assert upkeep.erase_user(store.storage.backend, ann, [ACTION]) == {ACTION: 1}
    commit(turns, conversation, actions=[decided])
    assert turns.load(conversation, action_id=action.id).action is None


def entry(scope, text, **fields):
    fields = {"step_id": digest(text)} | fields
    return Entry(scope.conversation(ODD), "u", scope.user_ref("u"), "user", "web", text, **fields)


def test_an_entry_is_rewritten_or_removed_where_it_is(store, scope):
    transcripts, query = store.storage.transcripts, EntryQuery(scope, "u", newest_first=False)
    for text in (ODD, "b", "c"):
        transcripts.append(None, entry(scope, text, turn_id=digest("t")), 600, None)
    first, second, third = transcripts.find(query)
    by_the_store = {"id": "", "created_at": 0, "expires_at": None, "number": 0}
    assert first._replace(**by_the_store) == entry(scope, ODD, turn_id=digest("t"))
    rewritten = second._replace(text=ODD * 2, role="tool")
    transcripts.update(None, second, text=ODD * 2, role="tool")
    transcripts.remove(None, first)
    assert [*transcripts.find(query)] == [*transcripts.find(query, 1)] == [rewritten, third]

    transcripts.delete(scope.user_ref("u"))
    transcripts.append(None, entry(scope, "same position"), None, None)
    transcripts.update(None, first, text="back")
    transcripts.remove(None, first)
    assert texts(transcripts.find(query)) == ["same position"]


def test_a_turn_sees_its_own_entries_and_those_from_before_it_first_ran(
    store, turns, scope, conversation
):
    def append(text, **fields):
        store.storage.transcripts.append(None, entry(scope, text, **fields), None, None)
        outlast(store, 0.001)

    queued = waiting(conversation, "t", user_ref=scope.user_ref("u"))
    running = queued._replace(status="running", ready_at=None, lease_until=5.0)
    commit(turns, conversation, put=[(None, queued, "{}")])
    append("before")
    commit(turns, conversation, update=[(queued, running)])
    outlast(store, 0.001)
    append("later")
    append("own", turn_id=queued.id)
    commit(turns, conversation, update=[(running, queued)])
    commit(turns, conversation, update=[(queued, running)])
    append("another's", turn_id=digest("another"))
    query = EntryQuery(scope, "u", turn_id=queued.id)
    assert texts(store.storage.transcripts.find(query, 2)) == ["own", "before"]


def test_jobs_are_marked(store):
    store.storage.jobs.mark("job")
    assert store.storage.jobs.last_runs("job", "another") == {
        "job": pytest.approx(store.now(), abs=100)
    }


def test_many_leases_are_renewed_together_and_the_lost_are_left_out(store, turns, scope):
    fences, until = [], round(store.now()) + 600
    for number, lease_until in enumerate([until, until, until, 5.0]):
        conversation = scope.conversation(str(number))
        fields = {"status": "running", "ready_at": None, "owner": f"owner {number}"}
        turn = waiting(conversation, "t", lease_until=lease_until, **fields)
        commit(turns, conversation, put=[(None, turn, "{}")])
        fences.append(Fence(turn.id, turn.owner))
    first, second, taken, _ = fences
    fences[2] = taken._replace(owner="an earlier one")
    lengths = dict(zip(fences, [2000, 4000, 2000, 2000], strict=True))
    assert turns.renew_all(lengths) == pytest.approx({first: 2000, second: 4000}, abs=100)
    left = {first: 2000, second: 4000, taken: 600}
    assert turns.time_left([*fences, taken]) == pytest.approx(left, abs=100)


def test_turns_by_position_by_time_and_counted(store, turns, scope, conversation):
    now, fields = round(store.now()), {"ready_at": None, "queued_at": 7.0}
    first = waiting(conversation, "a", 1, status="running", lease_until=5.0, **fields)
    second = waiting(conversation, "b", 2, ready_at=3.0, queued_at=3.0)
    timer = waiting(conversation, "c", None, status="pending", ready_at=now + 600.0)
    failed = waiting(conversation, "d", None, status="failed", **fields)
    commit(
        turns,
        conversation,
        now + 600,
        put=[(None, t, "{}") for t in (failed, timer, second, first)],
    )
    assert turns.unfinished(conversation, 1) == [first]
    assert turns.by_due_time(conversation) == [second, first, timer]
    assert [turns.due([scope], within=within) for within in (-9, 300, 900)] == [
        [],
        [],
        [conversation],
    ]
    assert turns.census(scope, now) == (1, 3.0, 0, 1, [conversation.id])


def test_a_change_can_be_fenced_and_replace_a_payload(turns, conversation, fence):
    def replace(payload, fence):
        snapshot = turns.load(conversation, fence.turn_id)
        built = change(snapshot, update=[(snapshot.turn, snapshot.turn)])
        return turns.commit(
            snapshot, built._replace(payloads={fence.turn_id: payload}, fence=fence)
        )

    assert replace("1", with_step(fence, "a"))
    with pytest.raises(StepRecorded):
        replace("2", with_step(fence, "a"))
    with pytest.raises(LeaseLost):
        replace("3", fence._replace(owner="another"))
    assert turns.contents(fence.turn_id).payload == "1"


def test_hundreds_of_channels_are_looked_at_together(store):
    scopes = [Scope.of(store.key_prefix, str(number)) for number in range(600)]
    assert store.storage.turns.due(scopes) == []

"""A seeded story of everything that can happen to a bot ends in the same way on every store.

Its delays all differ, and are far longer than the test, so the machine's speed decides nothing.
"""

import random
from collections import Counter, defaultdict

import pytest

from chat_state import Retry, TranscriptsConfig
from chat_state.exceptions import RetryLater
from chat_state.stores import MemoryStore
from chat_state.testing import advance
from tests.support.backends import SHARED
from tests.support.events import burst, click, mention, texts

MODES = [
    {"concurrency": "interrupt", "debounce": 70_001},
    {"concurrency": "interrupt"},
    {"concurrency": "serial", "debounce": 70_001},
    {"concurrency": "serial"},
    {"concurrency": "parallel"},
    {"concurrency": "drop"},
]
CONVERSATIONS, ACTORS = ("a", "b"), ("U1", "U2")
DEEDS = ["subscribe", "step", "schedule", "unschedule", "ask", "ask", "fail", "fail"]
# Conversations run side by side, so a handler may touch only its own.
MEANWHILE = ["send", "send", "send", "press", "stop", "erase_local_user"]
EVENTS = [*["send"] * 6, *["press", "wait"] * 3, *MEANWHILE, "repeat", "retry", "discard"]
EVENTS += ["deploy", "erase_conversation", "erase_user"]


def delay(rng):
    return rng.uniform(1e5, 1e6)


class Story:
    def __init__(self, make_bot, store, seed):
        self.make_bot, self.store, self.rng = make_bot, store, random.Random(seed)
        self.told, self.sent, self.tokens = defaultdict(list), [], defaultdict(list)
        self.effects = Counter()
        self.deploy(self.rng, None, MODES[seed % len(MODES)])

    def tell(self, length):
        for _ in range(length):
            self.happen(self.rng.choice(EVENTS), self.rng, self.rng.choice(CONVERSATIONS))
            self.look()
        advance(self.bot, 1e8)
        self.look()
        assert not list(self.store.storage.turns.busy(self.bot.scope))
        assert set(self.effects.values()) <= {1}
        return self.told

    def happen(self, event, rng, where):
        self.told[where].append((event, getattr(self, event)(rng, where)))

    def look(self):
        for where in CONVERSATIONS:
            thread = self.bot.thread(where)
            entries = texts(thread.transcript.last(6, everyone=True))
            self.told[where].append((thread.state(), thread.is_subscribed(), entries))
        for actor in ACTORS:
            export = self.bot.export_user(f"web:{actor}")
            turns = Counter((turn["conversation"], turn["status"]) for turn in export["turns"])
            self.told[actor].append((turns, Counter(each["choice"] for each in export["actions"])))

    # What can happen

    def deploy(self, rng, where, mode=None):
        options = {"transcripts": TranscriptsConfig(), "retry": Retry(attempts=2)}
        self.bot = bot = self.make_bot(adapter=self.store, **options, **mode or rng.choice(MODES))
        bot.on_message(self.answer), bot.on_timer("ring")(self.note), bot.on_action("pay")(self.pay)
        bot.on_failure(lambda thread, failure: self.note(thread, failure.event))

    def send(self, rng, where):
        number, is_mention = f"{where}{rng.getrandbits(32)}", rng.random() < 0.7
        actor = rng.choice([*ACTORS, ACTORS[0], *[f"only in {where}"] * 2])
        self.sent.append(mention(number, conversation=where, actor=actor, is_mention=is_mention))
        return self.bot.dispatch(self.sent[-1])

    def repeat(self, rng, where):
        sent = [message for message in self.sent if message.conversation == where]
        return sent and self.bot.dispatch(rng.choice(sent))

    def press(self, rng, where):
        tokens, actor = self.tokens[where][-3:], rng.choice([*ACTORS, f"only in {where}"])
        return tokens and self.bot.dispatch(
            click(rng.choice(tokens), conversation=where, actor=actor)
        )

    def wait(self, rng, where):
        return advance(self.bot, delay(rng) / 2)

    def stop(self, rng, where):
        return self.bot.cancel(where)

    def retry(self, rng, where):
        return self.bot.retry_failed(where, fresh=rng.random() < 0.5)

    def discard(self, rng, where):
        failed = [turn for turn in self.bot.failed() if turn.conversation == where]
        return failed and self.bot.discard(failed[0].turn_id)

    def erase_user(self, rng, where):
        return self.bot.erase_user(f"web:{rng.choice(ACTORS)}")

    def erase_local_user(self, rng, where):
        return self.bot.erase_user(f"web:only in {where}")

    def erase_conversation(self, rng, where):
        return self.bot.erase_conversation(where)

    # The bot

    def note(self, thread, event):
        about = getattr(event, "text", None) or event.data
        self.told[thread.conversation].append((type(event).__name__, about, thread.user_id))
        thread.transcript.append(f"noted {about}")

    def pay(self, thread, action):
        self.effects["decided", action.data[0], thread.attempt] += 1
        self.note(thread, action)

    def answer(self, thread, message):
        where, attempt = thread.conversation, thread.attempt
        self.told[where].append((burst(message), attempt))
        rng, draft = random.Random(message.id), random.Random(f"{message.id} {attempt}")
        thread.update_state(lambda seen: [*(seen or [])[-3:], message.text])
        for deed in rng.sample(DEEDS, 3):
            if draft.random() < 0.25:
                self.happen(draft.choice(MEANWHILE), draft, where)
            if deed == "subscribe":
                thread.subscribe()
            elif deed == "step":
                thread.once("step", lambda: self.count_step(thread), returns=None)
            elif deed == "schedule" and draft.random() < 0.7:
                thread.schedule("ring", [message.text, attempt], after=delay(draft))
            elif deed == "unschedule" and draft.random() < 0.7:
                thread.unschedule("ring")
            elif deed == "ask":
                terms = {"choices": ["yes"], "allowed": "anyone", "timeout": delay(draft)}
                name = f"{message.text} {rng.random()}"
                self.tokens[where].append(thread.approval("pay", [name, attempt], **terms)["yes"])
            elif deed == "fail" and draft.random() < 0.6:
                raise RetryLater(delay(draft) / 4)
        thread.transcript.append(f"re {message.text}")

    def count_step(self, thread):
        self.effects["step", thread.turn_id] += 1


@pytest.mark.backends(*SHARED)
@pytest.mark.parametrize(
    "seed", [16, 18, *(pytest.param(n, marks=pytest.mark.volume) for n in (*range(16), 19, 22))]
)
@pytest.mark.quick_for([16])
def test_it_ends_as_on_the_memory_store(make_bot, store, seed):
    expected = Story(make_bot, MemoryStore(), seed).tell(40)
    assert Story(make_bot, store, seed).tell(40) == expected
    assert "re " in str(expected)


@pytest.mark.backends("memory")
@pytest.mark.parametrize("seed", range(len(MODES) * 2))
def test_it_repeats_no_step_or_decision_and_strands_no_turn(make_bot, store, seed):
    story = Story(make_bot, store, 100 + seed)
    story.tell(60)
    assert story.effects

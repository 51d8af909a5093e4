"""The sending side. Like a chat platform, it sends each event until it has been answered."""

from collections import deque
from dataclasses import replace
from itertools import islice
from time import monotonic

from chat_state import Click, Message

MOMENTS = ("at the start", "after the state", "at the end")


class Platform:
    def __init__(self, rng, events, conversations, planned_faults):
        struck = rng.sample(range(events), len(planned_faults))
        faults = {
            n: [fault, rng.choice(MOMENTS)] for n, fault in zip(struck, planned_faults, strict=True)
        }
        self._rng, self._asked = rng, set()
        self._twice = {str(number) for number in rng.sample(range(events), events // 5)}
        self._scripts = {f"c{number}": deque() for number in range(conversations)}
        self.harmless = []
        """The same messages in their order, with no fault planned."""
        for number in range(events):
            key = f"c{rng.randrange(conversations)}"
            data = {
                "fault": faults.get(number),
                "approval": number % 10 == 0,
                "timer": number % 10 == 5,
            }
            fields = {"id": str(number), "text": str(number), "conversation": key, "actor": key}
            self._scripts[key].append(message := Message(is_mention=True, data=data, **fields))
            self.harmless.append(replace(message, data=data | {"fault": None}))
        self.ready = deque(script[0] for script in self._scripts.values() if script)
        self.answered, self.steps, self._put_off = 0, [], deque()

    def add_steps(self, scripts):
        """Those of the agents' conversations."""
        self.steps = [step for script in scripts for step in script]
        self._scripts |= {script[0].conversation: deque(script) for script in scripts}
        self.ready.extend(script[0] for script in scripts)

    def retry_put_off(self):
        """Whether any step is still put off. Due ones go last, so as not to fill the workers."""
        while self._put_off and self._put_off[0][0] < monotonic():
            self.ready.append(self._put_off.popleft()[1])
        return bool(self._put_off)

    def take(self):
        return self.ready.popleft()

    def unanswered(self, event):
        if isinstance(event, Message | Click):
            self.ready.appendleft(event)
        else:
            self._put_off.append((monotonic() + 0.3, event))

    def on_answer(self, event):
        script = self._scripts[event.conversation]
        if not script or script[0] is not event:
            return
        is_message = isinstance(event, Message)
        self.answered += is_message
        script.popleft()
        # Often at once, so that the next message and the repeat meet this one's turn.
        for follower in [*islice(script, 1), *[event] * (is_message and event.id in self._twice)]:
            (self.ready.appendleft if self._rng.random() < 0.7 else self.ready.append)(follower)

    def on_tokens(self, conversation, approval, tokens):
        if approval not in self._asked:
            self._asked.add(approval)
            self.ready.extendleft(clicks(conversation, approval, tokens))


def clicks(conversation, approval, tokens):
    where = {"conversation": conversation, "actor": conversation}
    return [Click(id=f"{approval}:{choice}", token=tokens[choice], **where) for choice in tokens]

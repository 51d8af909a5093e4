from collections import Counter
from typing import Any

from django.core.management.base import CommandParser

from chat_state.management.base import ChatStateCommand, describe
from chat_state.runtime import registry
from chat_state.runtime.engine import recovery
from chat_state.runtime.setup import Setup
from chat_state.runtime.upkeep import failed, sweeps
from chat_state.stores.codec import readable
from chat_state.stores.records import Turn


class Command(ChatStateCommand):
    help = "Queue failed turns again, each conversation's in their order of arrival."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--channel", action="append", help="Only this one. May be repeated.")
        parser.add_argument("--conversation", help="Only the conversation with this key.")
        parser.add_argument("--error", default="", help="Only if the traceback has these words.")
        parser.add_argument(
            "--fresh", action="store_true", help="Run them on the present state, with no replay."
        )
        parser.add_argument(
            "--dry-run", action="store_true", help="Count them, and change nothing."
        )

    def handle(
        self,
        *,
        channel: list[str] | None,
        conversation: str | None,
        error: str,
        fresh: bool,
        dry_run: bool,
        **options: Any,
    ) -> None:
        def retry(name: str) -> None:
            setup = registry.setup_of(name)
            found = failed.unexpired(setup, conversation)
            words = error.lower().split()
            chosen = [t for t in found if all(word in readable(t.error).lower() for word in words)]
            said = f"would retry {len(chosen)}" if dry_run else _retry(setup, chosen, fresh)
            self.stdout.write(f"{name}: {said}")

        sweeps.despite_outages(self.channel_names(channel), retry)


def _retry(setup: Setup, chosen: list[Turn], fresh: bool) -> str:
    queued = failed.requeue(setup.turns, chosen, fresh)
    if not setup.delivery.runs_in_pool:  # Else the web servers find them, and outlive this command.
        recovery.proceed_all(setup, conversations=list(queued))
    now, states = {t.id: t for t in setup.turns.find([t.id for t in chosen])}, Counter[str]()
    for before in chosen:
        turn = now.get(before.id)
        is_new = bool(turn and turn.failed_at != before.failed_at)
        states[
            failed.progress(
                turn and turn.status, turn.failures if turn else 0, has_failed_since=is_new
            )
        ] += 1
    return (
        f"queued {sum(queued.values())} again"
        + f" ({describe(dict(sorted(states.items())))})" * bool(states)
    )

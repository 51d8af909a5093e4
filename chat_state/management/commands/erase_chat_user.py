from typing import Any

from chat_state.management.base import UserCommand, describe
from chat_state.runtime.sweeps import despite_outages
from chat_state.runtime.user_data import UserData


class Command(UserCommand):
    help = "Delete one user's transcripts, stored turns and actions. Thread state is not covered."

    def handle(self, *, user_id: str, channel: list[str] | None, **options: Any) -> None:
        def erase(home: UserData) -> None:
            self.stdout.write(f"Erased from {home.scope.channel}: {describe(home.erase())}")

        despite_outages(self.homes(user_id, channel), erase)

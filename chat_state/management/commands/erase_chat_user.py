from typing import Any

from chat_state.management.base import UserCommand, describe
from chat_state.runtime.upkeep.sweeps import despite_outages
from chat_state.runtime.upkeep.users import UserData


class Command(UserCommand):
    help = "Delete one user's transcripts, stored turns, actions and private conversations."

    def handle(self, *, user_id: str, channel: list[str] | None, **options: Any) -> None:
        def erase(data: UserData) -> None:
            name, counts = data.scope.channel, data.erase()
            if not self.is_in_other_store(data):
                self.stdout.write(f"Erased from {name}: {describe(counts)}")
            elif any(counts.values()):
                self.stdout.write(f"Erased from an earlier store of {name}: {describe(counts)}")

        despite_outages(self.by_channel(user_id, channel), erase)

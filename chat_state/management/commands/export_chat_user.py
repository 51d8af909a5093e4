from typing import Any

from chat_state.management.base import UserCommand
from chat_state.runtime.upkeep.users import stream_export


class Command(UserCommand):
    help = "Write all that is stored of one user to standard output, as JSON."

    def handle(self, *, user_id: str, channel: list[str] | None, **options: Any) -> None:
        found = self.by_channel(user_id, channel)
        wanted = [data for data in found if not (self.is_in_other_store(data) and data.is_empty())]
        for piece in stream_export(user_id, wanted):
            self.stdout.write(piece, ending="")

import signal
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn

from django.core.management.base import CommandError, CommandParser

from chat_state.management.base import ChatStateCommand
from chat_state.runtime import registry
from chat_state.runtime.engine import workers
from chat_state.runtime.upkeep import sweeps
from chat_state.runtime.upkeep.watcher import watcher


class Command(ChatStateCommand):
    help = "Run the turns that are due, such as those of a worker that died."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--channel", action="append", help="Only this one. May be repeated.")
        parser.add_argument(
            "--watch", action="store_true", help="Keep running them as they fall due, and sweep."
        )

    def handle(
        self, *, channel: list[str] | None, watch: bool, verbosity: int, **options: Any
    ) -> None:
        names = self.channel_names(channel)
        if watch:
            self._watch(names, verbosity)

        def resume(name: str) -> None:
            count = registry.channels[name].resume()
            if verbosity:
                self.stdout.write(f"{name}: ran {count} turn{'' if count == 1 else 's'}")

        sweeps.despite_outages(names, resume)

    def _watch(self, names: list[str], verbosity: int) -> NoReturn:
        if not names:
            raise CommandError("No bots.py defines a channel.")
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
        workers.run_in_this_pool([registry.setup_of(name) for name in names])
        watcher.start()
        if verbosity:
            self.stdout.write(f"Watching {', '.join(names)}. Stop with Ctrl-C.")
            self.stdout.flush()
        with suppress(KeyboardInterrupt):
            threading.Event().wait()
        sys.exit(0)

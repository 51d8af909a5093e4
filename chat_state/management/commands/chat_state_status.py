import json
from dataclasses import asdict
from typing import Any

from django.core.checks import Tags
from django.core.management.base import CommandError, CommandParser

from chat_state.management.base import ChatStateCommand
from chat_state.runtime.upkeep.status import Status, read_status


class Command(ChatStateCommand):
    help = "Show each channel's turns. Exits with 1 if turns are stalled, 2 if a store is down."
    # These import the URLs, which may define channels. Others may need a database that is down.
    requires_system_checks = (Tags.urls,)

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", help="Write JSON.")

    def handle(self, **options: Any) -> None:
        status = read_status()
        if options["json"]:
            summary = {"stalled": status.stalled, "warnings": status.warnings}
            self.stdout.write(json.dumps(asdict(status) | summary, indent=2))
        else:
            self._print(status)
        if status.outages:
            raise CommandError("A store is unavailable.", returncode=2)
        if status.stalled:
            raise CommandError("Turns are stalled.")

    def _print(self, status: Status) -> None:
        for each in status.channels:
            oldest = f" (oldest {each.oldest_waiting_seconds:.0f} s)" if each.waiting else ""
            self.stdout.write(
                f"{each.channel}: {each.waiting} waiting{oldest}, {each.running} running, "
                f"{each.failed} failed, {each.stalled_leases} stalled leases"
            )
            wait_queues = {"an outage": each.waiting_for_outage, "their cap": each.waiting_for_cap}
            for reason, by_tenant in wait_queues.items():
                for tenant, count in by_tenant.items():
                    self.stdout.write(f"  {count} of tenant {tenant!r} wait for {reason}")
            for service, count in each.waiting_for_service.items():
                self.stdout.write(f"  {count} wait for service {service!r}")
        for job in status.jobs:
            when = "never ran" if job.seconds_ago is None else f"ran {job.seconds_ago:.0f} s ago"
            self.stdout.write(f"{job.job} on {job.store}: {when}")
        for warning in status.warnings:
            self.stdout.write(self.style.WARNING(warning))

import os
import subprocess
import sys

import pytest

from tests.support.processes import ROOT


@pytest.fixture
def example(tmp_path):
    """Migrates the example project, with only these of its variables set."""

    def prepare(**variables):
        theirs = ("AGENT_", "DJANGO_", "SLACK_", "TELEGRAM_", "CELERY_", "REDIS_URL", "SECRET_KEY")
        env = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
        env |= {"DATABASE_URL": f"sqlite:///{tmp_path}/db.sqlite3", **variables}

        def manage(*arguments):
            command = [sys.executable, "manage.py", *arguments]
            return subprocess.check_output(command, env=env, cwd=ROOT, text=True)

        manage("migrate")
        return env, manage

    return prepare

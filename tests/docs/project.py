"""A fresh ``startproject``, filled with the code of one page of the docs.

A block whose first line is ``# some/file.py`` is added to that file. The others run, in order,
in ``manage.py shell``.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from django.core.management import call_command

from tests.support.processes import ROOT


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


class Project:
    def __init__(self, folder, python=sys.executable, **variables):
        self.folder, self.python = Path(folder), python
        self.env = {
            k: v for k, v in os.environ.items() if k != "DJANGO_SETTINGS_MODULE"
        } | variables
        call_command("startproject", "mysite", self.folder)
        (self.folder / "support").mkdir()
        call_command("startapp", "support", self.folder / "support")

    def run(self, *arguments):
        done = subprocess.run(
            [self.python, *arguments],
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *arguments):
        return subprocess.Popen([self.python, *arguments], cwd=self.folder, env=self.env)

    def add(self, name, code):
        with (self.folder / name).open("a") as file:
            file.write(f"\n{code}\n")

    def follow(self, page, then=""):
        blocks, script = python_blocks(page), []
        if not any("INSTALLED_APPS" in block for block in blocks):
            self.add("mysite/settings.py", 'INSTALLED_APPS += ["chat_state", "support"]')
        self.add("mysite/settings.py", 'ALLOWED_HOSTS = ["testserver"]')
        for block in blocks:
            if name := re.match(r"# (\S+\.py)\n", block):
                self.add(name[1], block)
            else:
                script.append(block)
        self.add("script.py", "\n".join([*script, then]))
        self.run("manage.py", "migrate")
        return self.run("manage.py", "shell", "-v", "0", "-c", "import script")

"""The web chat's real clients, which `make test` installs from npm."""

import shutil

import pytest

from tests.support.processes import ROOT

CLIENTS = ROOT / "tests/web/clients"


def need_clients():
    if not (shutil.which("node") and (CLIENTS / "node_modules").exists()):
        reason = "needs Node, and the clients that `make test` installs"
        pytest.skip(reason, allow_module_level=True)

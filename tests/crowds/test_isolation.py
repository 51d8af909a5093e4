"""No turn meets another's schema, settings, locks or language, whatever they all do."""

import json
import subprocess
import sys

import pytest
from django.db import connections

from tests.support import backends
from tests.support.processes import ROOT

pytestmark = pytest.mark.backends("postgres")
TENANTS = {
    "INSTALLED_APPS": ["django_tenants", "django.contrib.contenttypes", "chat_state"],
    "SHARED_APPS": ["django_tenants", "django.contrib.contenttypes", "chat_state"],
    "TENANT_APPS": ["django.contrib.contenttypes"],
    "TENANT_MODEL": "contenttypes.ContentType",
    "DATABASE_ROUTERS": ["django_tenants.routers.TenantSyncRouter"],
}
TENANTS_ENGINE = {"ENGINE": "django_tenants.postgresql_backend"}
SET_UPS = {
    "no reuse": ({"CONN_MAX_AGE": 0}, {}),
    "reuse": ({"CONN_MAX_AGE": 60}, {}),
    "pool": ({"CONN_MAX_AGE": 0, "OPTIONS": {"pool": {"min_size": 1, "max_size": 2}}}, {}),
    "tenants": (TENANTS_ENGINE, TENANTS),
    "tenants with few SETs": (TENANTS_ENGINE, TENANTS | {"TENANT_LIMIT_SET_CALLS": True}),
}


@pytest.mark.quick_for([1, "pool"], [1, "tenants with few SETs"])
@pytest.mark.parametrize(("seed", "turns"), [(1, 45), (2, 200), (3, 200)])
@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.system
def test_many_turns_of_many_tenants(backend, store, set_up, seed, turns):
    pytest.importorskip("django_tenants")
    database, settings = SET_UPS[set_up]
    env = backends.child_environment(
        backend,
        store.key_prefix,
        DATABASES={"default": connections[backend].settings_dict | database},
        CHAT_STATE_MAX_CONNECTIONS=3,
        CHAT_STATE_THREADS={"handler": 4},
        **settings,
    )
    command = [sys.executable, "-m", "tests.crowds.mixed_turns", str(seed), str(turns)]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "seen wrongly": [],
        "rows out of place": [],
        "rows lost": [],
        "errors": [],
        "most connections": 3,
    }

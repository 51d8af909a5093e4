"""A long, broken stream with an approval, through real processes at the platforms' real rates."""

from urllib.parse import urlencode

import pytest

from tests.support import sites
from tests.support.platform_rules import Refusal

pytestmark = pytest.mark.backends("postgres")


@pytest.mark.parametrize("delivery", ["background", "celery"])
@pytest.mark.quick_for(["background"])
def test_it_is_shown_once_within_the_limits(backend, store, tape, children, api, broker, delivery):
    bots = {"replier": [delivery, {"concurrency": "serial"}]}
    env = sites.project(backend, store, tape, bots, API_URL=api.url, CELERY_BROKER_URL=broker.url)
    site = sites.gunicorn(children, "tests.project.web:with_celery()", env)
    if delivery == "celery":
        sites.celery(children, "tests.project.celery", env, *sites.WORKER, "-c", "2")
    api.gap, api.script["sendMessage"] = 0.95, [None, Refusal(429, "Too Many Requests")]
    for key in ("slack:A1:T1:C1:1.0", "telegram:bot:7"):
        sites.fetch(
            f"{site}sync?{urlencode({'channel': 'replier', 'text': 'hi', 'conversation': key})}"
        )
    tape.wait_for("end", 2, timeout=120)
    shown = api.chat()
    assert ("".join(shown).count("@all"), api.pings, api.too_fast) == (120, [], 0)
    assert (len(shown), sum(text.endswith("Timed out") for text in shown)) == (6, 2)

import pytest

from tests.support.processes import ROOT

api = pytest.importorskip("mypy.api", reason="`make dev` installs it")

BOT = """
from typing import Any, assert_type
from pydantic import BaseModel
from chat_state import Channel, Message, Outcome, StoreConfig, Thread, get_store

class Ticket(BaseModel):
    stage: str

bot = Channel("bot", store=StoreConfig(state=Ticket))
assert_type(bot.thread("c").state(), Ticket | None)
assert_type(Channel("plain").thread("c").state(), Any | None)

@bot.on_message
async def answer(thread: Thread[Ticket], message: Message) -> None:
    assert_type(await thread.astate(), Ticket | None)
    assert_type(thread.once("n", lambda: 1), int)
    assert_type(thread.once("n", lambda: {"stage": "new"}, returns=Ticket), Ticket)
    assert_type(thread.once("n", object, returns=None, atomic=True), None)
    assert_type(await thread.aonce("n", thread.astate, returns=Ticket | None), Ticket | None)
    assert_type(await thread.aonce("n", thread.ais_subscribed), bool)
    assert_type(await bot.adispatch(message), Outcome)
    assert_type(await get_store().aset("k", 1.5), float)
    thread.set_state("no ticket")  # type: ignore[arg-type]
"""


def test_state_has_the_users_type(tmp_path, monkeypatch):
    (tmp_path / "bot.py").write_text(BOT)
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    options = ["--strict", "--config-file=", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    report, _, status = api.run([*options, str(tmp_path / "bot.py")])
    assert status == 0, report

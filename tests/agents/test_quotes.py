"""What a message replies to reaches the model, and is kept no longer than its turn."""

import re
from dataclasses import replace

import pytest

from chat_state import File, Thread
from chat_state.testing import advance
from tests.agents.shop import PIXELS
from tests.support.events import click, mention, texts
from tests.support.models import calls, lines, says

pytestmark = pytest.mark.backends("memory")
only_a_graph = pytest.mark.parametrize("shop", ["langgraph"], indirect=True)


def reply(text, quoted="Wo ist es?", files=()):
    return replace(mention(text), quote=replace(mention(quoted, actor="U2"), files=files))


def photo(name):
    return File(name=f"{name}.png", media_type="image/png", reference=str(name), size=10)


def test_a_quote_reaches_the_model_also_in_a_retry_and_is_stored_no_longer_than_its_turn(
    shop, model, raw
):
    bot = shop.deploy()
    model.script += [529, says("Where is it?")]
    bot.dispatch(reply("In English"))
    assert "Wo ist es?" in raw() and "Wo ist es?" not in str(bot.export_user("web:U1"))
    advance(bot, 1000)
    assert texts(shop.posted) == ["Where is it?"]
    quote, words = lines(model.requests[-1])
    assert "Wo ist es?" in quote and words == "user: In English"
    assert "In English" in raw() and "Wo ist es?" not in raw()


def test_each_quote_of_a_burst_names_its_message(shop, model):
    model.script += [says("Done")]
    shop.deploy().dispatch(replace(reply("Two", "Vor Two"), earlier=(reply("One", "Vor One"),)))
    sent = "\n".join(lines(model.requests[0]))
    found = re.findall(r"message (\d) of the last 2 replies to .*\nVor (\w+)", sent)
    assert found == [("1", "One"), ("2", "Two")]


def test_an_approval_keeps_no_quote_and_outlasts_a_bystanders_edit(shop, model, raw):
    bot = shop.deploy()
    model.script += [says("Hi"), calls("refund", order=1, note=""), says("Done")]
    bot.dispatch(other := mention("helo", actor="U3"))
    bot.dispatch(reply("Refund that"))
    assert "Refund that" in raw() and "Wo ist es?" not in raw()
    bot.edit_message(other.conversation, other.id, "hello")
    bot.dispatch(click(shop.posted[-1].buttons["approve"]))
    assert (shop.ran, texts(shop.posted)[-1]) == (["refund 1"], "Done")


def test_a_quoted_photo_is_read_before_those_of_earlier_turns(shop, model, monkeypatch):
    read, bot = [], shop.deploy()
    monkeypatch.setattr(Thread, "download", lambda _, file, limit: read.append(file) or PIXELS)
    model.script += [says("a"), says("b")]
    bot.dispatch(replace(mention("Album"), files=(*map(photo, range(20)),)))
    bot.dispatch(reply("What is this?", files=(photo("quoted"),)))
    assert photo("quoted") in read


@only_a_graph
def test_a_history_that_a_graph_has_trimmed_keeps_no_quote(shop, model, raw):
    from langchain.agents.middleware import before_model
    from langchain_core.messages import RemoveMessage

    @before_model
    def trim(state, runtime):
        return {"messages": [RemoveMessage(id=each.id) for each in state["messages"][:-2]]}

    shop.middleware.append(trim)
    bot = shop.deploy()
    model.script += [says("a"), says("b")]
    bot.dispatch(mention("One"))
    bot.dispatch(reply("Two"))
    assert "Wo ist es?" in lines(model.requests[-1])[0]
    assert "compacted" in raw() and "Wo ist es?" not in raw()


@only_a_graph
@pytest.mark.parametrize("part", [slice(None), slice(-25, None), slice(-5)])
@pytest.mark.parametrize("keeps_its_id", [False, True])
def test_a_quote_that_a_graph_has_reworded_or_cut_is_not_kept_nor_is_its_file(
    shop, model, raw, monkeypatch, part, keeps_its_id
):
    from langchain.agents.middleware import before_model
    from langchain_core.messages import RemoveMessage
    from langgraph.graph.message import REMOVE_ALL_MESSAGES

    @before_model
    def reword(state, runtime):
        [quote, *_] = state["messages"]
        content = [each | {"text": each["text"][part].replace("?", "!")} for each in quote.content]
        if keeps_its_id:
            return {"messages": [quote.model_copy(update={"content": content})]}
        reworded = [("user", content), *state["messages"][1:]]
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *reworded]}

    monkeypatch.setattr(Thread, "download", lambda _, file, limit: b"Wer war es?")
    shop.middleware.append(reword)
    model.script += [says("a")]
    shop.deploy().dispatch(reply("Two", files=(File(name="a.txt", reference="r"),)))
    assert "Wer war es!" in str(model.requests[0])
    assert ("not kept" in raw()) != keeps_its_id  # Then the history is not stored at all.
    assert "Wo ist es" not in raw() and "Wer war es" not in raw()


@only_a_graph
@pytest.mark.parametrize("more", [{"quote": mention("Hi", actor="U2")}, {"files": (photo(1),)}])
def test_a_guard_of_the_last_message_sees_the_users_words(shop, model, monkeypatch, more):
    from langchain.agents.middleware import PIIMiddleware

    monkeypatch.setattr(Thread, "download", lambda _, file, limit: PIXELS)
    shop.middleware.append(PIIMiddleware("email"))
    model.script += [says("a")]
    shop.deploy().dispatch(replace(mention("Write to ann@a.test"), **more))
    assert "[REDACTED_EMAIL]" in str(model.requests) and "ann@a.test" not in str(model.requests)

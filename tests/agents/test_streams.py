"""``stream``, given to ``thread.areply`` on the mocks, or read by hand."""

from base64 import b64encode

import pytest

from chat_state import File, Retry, TranscriptsConfig
from chat_state.testing import advance, capture_replies
from chat_state.testing.helpers import wait_until
from tests.agents.shop import IMAGE, PIXELS
from tests.platforms.chats import Chat
from tests.support.events import mention
from tests.support.models import Slow, calls, lines, says, thinks

pytestmark = pytest.mark.backends("postgres")


@pytest.fixture
def bot(shop, make_bot):
    bot = make_bot(transcripts=TranscriptsConfig(), retry=Retry(delay=10))

    @bot.on_message
    @bot.on_action("agent")
    async def answer(thread, event):
        await thread.areply(said := shop.framework.stream(thread, shop.agent(), event))
        assert thread.attempt > shop.failures
        shop.posted.append(said.reply)

    return bot


@pytest.fixture(params=["slack", "telegram"])
def chat(request, bot, api, quick_pace):
    (chat := Chat(request.param, False, api, bot)).connect()
    chat.say = lambda text: bot.dispatch(mention(text, conversation=chat.key, platform=chat.name))
    yield chat
    assert api.pings == []


def test_it_is_shown_as_written_with_its_tool_and_buttons_and_stored_once(shop, chat, api, model):
    @shop.tool
    def look_up(order: int):
        wait_until(lambda: api.chat() == ["Let me see.\n\nRunning look_up…"])

    def seen(words):
        wait_until(lambda: words != " me" or api.chat() == ["Let me"])

    shop.failures, note = 1, "[x](https://a.b) *y*"
    first = Slow(says("Let me **see**."), calls("look_up", order=1), between=seen)
    model.script += [first, calls("refund", order=1, note=note), says("**Done**")]
    chat.say("Refund"), advance(chat.bot, 20)
    asked = f'Let me see.\n\nMay I go ahead with refund (order: 1, note: "{note}")?'
    assert api.chat() == [f"{asked}[approve][deny]"]
    chat.press(api.tokens()[0]), advance(chat.bot, 20)
    assert (api.chat(), shop.ran) == ([f"{asked}\n\nDecided: approve", "Done"], ["refund 1"])
    assert chat.transcript() == [reply.text for reply in shop.posted]
    model.script.append(says("Yes"))
    chat.say("Sure?")
    assert lines(model.requests[-1])[-8:] == [
        *["user: Refund", "assistant: Let me **see**.", "call look_up"],
        lines(model.requests[1])[-1],
        *["call refund", "result: paid", "assistant: **Done**", "user: Sure?"],
    ]


def test_a_stream_that_is_cut_is_no_answer(shop, chat, api, model):
    model.script += [Slow(says("Half of it"), between=lambda words: words != " of"), says("Whole")]
    chat.say("Hi"), advance(chat.bot, 20)
    assert api.chat() == chat.transcript() == ["Whole"]


def test_words_that_a_guardrail_refuses_are_never_sent(shop, chat, api, model):
    async def passes(output):
        return False

    shop.guard(passes)
    model.script += [[says("A hidden"), calls("look_up", order=1)], says("The hidden")]
    chat.say("Hi")
    assert ("hidden" in str(api.calls), api.chat(), len(chat.bot.failed())) == (False, [], 1)


def test_reasoning_is_never_sent(shop, chat, api, model):
    model.script += [
        [thinks("A hidden"), calls("look_up", order=1)],
        [thinks("hidden"), says("Ok")],
    ]
    chat.say("Hi")
    assert ("hidden" in str(api.calls), api.chat()) == (False, ["Ok"])


def test_it_is_an_iterator_of_text_that_is_stored_once_even_behind_another(shop, make_bot, model):
    bot, pieces = make_bot(transcripts=TranscriptsConfig()), []

    @bot.on_message
    async def answer(thread, event):
        async def passing_on():
            async for piece in said:
                pieces.append(piece)
                yield piece

        said = shop.framework.stream(thread, shop.agent(), event)
        await thread.areply(passing_on())
        shop.posted.append(said.reply)

    model.script += [[says("One moment"), calls("look_up", order=1)], says("It is sent")]
    with capture_replies(bot) as replies:
        bot.dispatch(mention())
    assert pieces == ["One", " moment", "\n\nIt", " is", " sent"]
    stored = [entry.text for entry in bot.transcripts.list("web:U1", roles=["assistant"])]
    assert stored == [replies[0].text] == [shop.posted[0].text] == ["".join(pieces)]
    assert (shop.posted[0].output, shop.posted[0].usage.requests) == ("It is sent", 2)


def test_the_model_gets_images_and_pdfs_and_is_told_of_the_rest(bot, model):
    kinds = {"a.png": "image/png", "b.pdf": "application/pdf", "c.zip": "application/zip"}
    files = [File(name=name, media_type=kind, reference=name) for name, kind in kinds.items()]
    files.append(File(name="huge.png", media_type="image/png", size=10**9))
    model.script += [says("Nice"), says("Yes")]
    with capture_replies(bot, files={"a.png": PIXELS, "b.pdf": b"%PDF\xfb\xff"}):
        bot.dispatch(mention("", id="1", files=files)), bot.dispatch(mention("Sure?"))
    first, later = (" ".join(lines(request)) for request in model.requests)
    assert IMAGE in first and b64encode(b"%PDF\xfb\xff").decode() in first and "Go on" not in first
    assert "'c.zip' (application/zip), which you cannot see" in first and "20 MiB" in first
    assert IMAGE in later and b64encode(PIXELS).decode() not in str(bot.export_user("web:U1"))


def test_a_question_from_run_is_never_read_as_markdown(shop, make_bot, model, api, quick_pace):
    bot = make_bot(transcripts=TranscriptsConfig())
    (chat := Chat("telegram", False, api, bot)).connect()

    @bot.on_message
    async def answer(thread, event):
        reply = await shop.framework.run(thread, shop.agent(), event)
        await thread.areply(reply.text, buttons=reply.buttons, markdown=True)

    model.script.append(calls("refund", order=1, note="[x](https://hidden.example)"))
    bot.dispatch(mention(conversation=chat.key))
    assert "[x](https://hidden.example)" in api.chat()[0]

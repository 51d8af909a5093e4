"""A fourth framework, on public names alone: a loop on the plain client."""

import pytest
from openai import AsyncOpenAI

from chat_state import Retry, TranscriptsConfig
from chat_state.contrib.agents import (
    Framework,
    RequestedCall,
    Result,
    Tokens,
    as_text,
    call_of,
    tool_key,
)
from chat_state.testing import advance
from tests.support.events import click, mention, texts
from tests.support.models import calls, lines, says


class Loop(Framework):
    """Its agent is a dict of async tools, each of which needs approval."""

    name = "loop"

    async def answer(self, run, agent, options):
        async def invoke(items):
            for number in range(1, 10):
                items += (output := await self.request(run, f"model {number}", items))
                await run.notes.response(number, output)
                asked = {tool_key(number, c.id): c for i in output for c in self.calls_in(i)}
                if not asked:
                    return "".join(map(self.words_in, output))
                refusals = await run.refusals({key: each.call for key, each in asked.items()})
                for key, each in asked.items():
                    result = await self.call(run, key, each, agent, refusals[key])
                    items += self.result_messages([(each, result)])
            raise RuntimeError("Too many requests.")

        return await run.answer(invoke)

    async def request(self, run, key, items):
        if not (record := await run.find_response(key)):
            async with run.request(["openai:gpt-4o"], items) as request:
                client = AsyncOpenAI(max_retries=0)
                response = await client.responses.create(model="gpt-4o", input=items)
                request.used(Tokens(response.usage.input_tokens, response.usage.output_tokens))
            record = await run.steps.keep(key, {"result": [i.to_dict() for i in response.output]})
        return record["result"]

    async def call(self, run, key, asked, tools, refusal):
        async def work():
            return {"result": refusal or await tools[asked.call.name](**asked.call.arguments)}

        run.approvals.taken(key)
        record, _ = await run.tool(key, work, asked.id)
        return Result(asked.id, record["result"])

    def is_prompt(self, message):
        return message.get("role") == "user"

    def message(self, role, content):
        return {"role": role, "content": content}

    def text(self, words):
        return {"type": "input_text", "text": words}

    def file(self, name, media_type, base64):
        return {"type": "input_image", "image_url": f"data:{media_type};base64,{base64}"}

    def words_in(self, response):
        return "".join(part["text"] for part in response.get("content", ()))

    def split(self, message):
        is_result = message.get("type") == "function_call_output"
        yield Result(message["call_id"], message["output"]) if is_result else message

    def calls_in(self, message):
        if message.get("type") != "function_call":
            return []
        return [
            RequestedCall(
                message["call_id"], call_of(message["name"], message["arguments"]), message
            )
        ]

    def result_messages(self, results):
        return [
            {"type": "function_call_output", "call_id": asked.id, "output": as_text(result.value)}
            for asked, result in results
        ]

    def with_file_names(self, content):
        return content


@pytest.mark.backends("memory")
def test_it_has_history_approvals_reruns_and_usage(make_bot, model):
    bot, paid, posted = make_bot(transcripts=TranscriptsConfig(), retry=Retry()), [], []

    async def pay(amount):
        return paid.append(amount) or "paid"

    @bot.on_message
    @bot.on_action("agent")
    async def answer(thread, event):
        posted.append(await Loop().run(thread, {"pay": pay}, event))

    model.script += [calls("pay", amount=5), 529, says("Done"), says("Yes")]
    bot.dispatch(mention("Pay")), bot.dispatch(click(posted[0].buttons["approve"]))
    advance(bot, 100), bot.dispatch(mention("Sure?"))
    assert (paid, texts(posted)[1:], bot.usage()[0].requests) == ([5], ["Done", "Yes"], 3)
    assert lines(model.requests[-1])[1:4] == ["call pay", "result: paid", "assistant: Done"]

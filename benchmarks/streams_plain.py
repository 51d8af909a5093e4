"""The README's agent in plain pydantic-ai, served through its own adapter. It stores nothing."""

from pydantic_ai import Agent
from pydantic_ai.ui.vercel_ai import VercelAIAdapter
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

agent = Agent("openai-responses:gpt-5.2", instructions="You are a shop's support.")


async def chat(request: Request) -> Response:
    return await VercelAIAdapter.dispatch_request(request, agent=agent)


application = Starlette(routes=[Route("/chat/ai", chat, methods=["POST"])])

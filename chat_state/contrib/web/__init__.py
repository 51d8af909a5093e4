"""A chat in the site's own pages: for the AI SDK, AG-UI, CopilotKit and the ``{% chat %}`` tag."""

from chat_state.contrib.pages import conversation, visitor
from chat_state.contrib.web.routes import urls

__all__ = ["conversation", "urls", "visitor"]

"""Makes the refresh of a Slack token exclusive.

Bolt refreshes a token in each thread that finds it about to expire, but a refresh works only once.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from inspect import iscoroutinefunction
from time import time
from typing import Any

from chat_state import Channel
from chat_state.contrib.platforms import call_user, run_shielded, store_key

_LONGEST_REFRESH = 30


def make_exclusive(authorize: Any, channel: Channel[Any]) -> None:
    """Have one process refresh a bot's token, while the others wait and then read the new one."""
    if not (rotator := getattr(authorize, "token_rotator", None)):
        return
    refresh = partial(type(rotator).perform_bot_token_rotation, rotator)

    def refresh_under_lock(bot: Any, minutes: int) -> Any:
        where = {"enterprise_id": bot.enterprise_id, "team_id": bot.team_id}
        key = store_key("slack:refresh", rotator.client_id, *map(str, where.values()))
        with channel.store.lock(key, ttl=_LONGEST_REFRESH, wait=_LONGEST_REFRESH):
            with suppress(NotImplementedError):
                latest = stored_bot(authorize, where, bot.is_enterprise_install)
                if latest and (latest.bot_token_expires_at or 0) > bot.bot_token_expires_at:
                    return latest
            if new := call_user(partial(refresh, bot=bot, minutes_before_expiration=minutes)):
                with suppress(NotImplementedError):
                    _call_installation_store(authorize, "save_bot", bot=new)
            return new

    def rotate(*, bot: Any, minutes_before_expiration: int = 120) -> Any:
        if _is_due(bot, minutes_before_expiration):
            return refresh_under_lock(bot, minutes_before_expiration)
        return None

    async def arotate(*, bot: Any, minutes_before_expiration: int = 120) -> Any:
        if _is_due(bot, minutes_before_expiration):
            return await run_shielded(refresh_under_lock, bot, minutes_before_expiration)
        return None

    rotator.perform_bot_token_rotation = arotate if iscoroutinefunction(refresh) else rotate


def stored_bot(authorize: Any, where: Mapping[str, Any], is_org_wide: bool) -> Any:
    """The workspace's bot, or None. Raises ``NotImplementedError`` if Bolt keeps no bots."""
    arguments = {**where, "is_enterprise_install": is_org_wide}
    return _call_installation_store(authorize, "find_bot", **arguments)


def _is_due(bot: Any, minutes_ahead: int) -> bool:
    return 0 < (bot.bot_token_expires_at or 0) <= time() + 60 * minutes_ahead


def _call_installation_store(authorize: Any, method: str, **arguments: Any) -> Any:
    if not (installations := getattr(authorize, "installation_store", None)):
        raise NotImplementedError
    name = f"async_{method}" if iscoroutinefunction(authorize.__call__) else method
    return call_user(partial(getattr(installations, name), **arguments))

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

    def once(*, bot: Any, minutes_before_expiration: int) -> Any:
        where = {"enterprise_id": bot.enterprise_id, "team_id": bot.team_id}
        key = store_key("slack:refresh", rotator.client_id, *map(str, where.values()))
        with channel.store.lock(key, ttl=_LONGEST_REFRESH, wait=_LONGEST_REFRESH):
            latest = stored_bot(authorize, where, bot.is_enterprise_install)
            if latest and (latest.bot_token_expires_at or 0) > bot.bot_token_expires_at:
                return latest
            new = call_user(
                partial(refresh, bot=bot, minutes_before_expiration=minutes_before_expiration)
            )
            if new:
                _in_installations(authorize, "save_bot", bot=new)
            return new

    def rotate(*, bot: Any, minutes_before_expiration: int = 120) -> Any:
        is_due = _is_due(bot, minutes_before_expiration)
        return (
            once(bot=bot, minutes_before_expiration=minutes_before_expiration) if is_due else None
        )

    async def arotate(*, bot: Any, minutes_before_expiration: int = 120) -> Any:
        call = partial(once, bot=bot, minutes_before_expiration=minutes_before_expiration)
        return await run_shielded(call) if _is_due(bot, minutes_before_expiration) else None

    rotator.perform_bot_token_rotation = arotate if iscoroutinefunction(refresh) else rotate


def stored_bot(authorize: Any, where: Mapping[str, Any], is_org_wide: bool) -> Any:
    """Return the bot from Bolt's installation store, or None unless that store keeps bots."""
    return _in_installations(authorize, "find_bot", **where, is_enterprise_install=is_org_wide)


def _is_due(bot: Any, minutes_ahead: int) -> bool:
    return bool(
        bot.bot_token_expires_at and bot.bot_token_expires_at <= time() + 60 * minutes_ahead
    )


def _in_installations(authorize: Any, method: str, **arguments: Any) -> Any:
    if installations := getattr(authorize, "installation_store", None):
        name = f"async_{method}" if iscoroutinefunction(authorize.__call__) else method
        with suppress(NotImplementedError):
            return call_user(partial(getattr(installations, name), **arguments))
    return None

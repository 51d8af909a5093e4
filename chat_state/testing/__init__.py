"""``StateStoreContract``: the pytest suite that every store must pass. Needs pytest."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{part}" for part in ("channels", "locks", "races", "sequences", "values"))
)

from chat_state.testing.contract import StateStoreContract  # noqa: E402

__all__ = ["StateStoreContract"]

from uuid import uuid4

import pytest

from chat_state.stores import StateStore
from chat_state.testing.channels import ChannelContract
from chat_state.testing.locks import LockContract
from chat_state.testing.races import RaceContract
from chat_state.testing.sequences import SequenceContract
from chat_state.testing.values import ValueContract


class StateStoreContract(
    ValueContract, LockContract, SequenceContract, RaceContract, ChannelContract
):
    """The tests that every ``StateStore`` must pass.

    Subclass it as ``TestMyStore``, with a ``store`` fixture. The store need not be empty.
    """

    @pytest.fixture
    def store(self) -> StateStore:
        raise NotImplementedError("Override the `store` fixture to return your store.")

    @pytest.fixture
    def key(self) -> str:
        return uuid4().hex

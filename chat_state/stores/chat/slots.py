"""The record of which turns have a tenant's slots."""

from chat_state.stores.backend import Add, Applied, Backend, Delete, Has, Lacks, Put, Write
from chat_state.stores.ids import nonce
from chat_state.stores.kinds import SLOTS
from chat_state.stores.records import TenantSlots


class SlotStorage:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def get(self, id_: str) -> TenantSlots | None:
        return next(iter(self._backend.get(SLOTS, [id_])), None)

    def swap(self, id_: str, old: TenantSlots | None, holders: str, ttl: float) -> bool:
        """Replace the record if it is still ``old``, and say if it was.

        With no ``holders``, the record is deleted.
        """
        row, times = SLOTS.row(TenantSlots(id_, nonce(), holders)), {"expires_at": ttl}
        guard = Has(SLOTS, id_, (("version", "=", old.version),)) if old else Lacks(SLOTS, id_)
        write: Write = (Put if old else Add)(SLOTS, row, times) if holders else Delete(SLOTS, [id_])
        return isinstance(self._backend.write([guard], [write]), Applied)

"""The record of which turns have a tenant's places."""

from chat_state.stores.backend import Add, Applied, Backend, Delete, Has, Lacks, Put, Write
from chat_state.stores.ids import nonce
from chat_state.stores.kinds import PLACES
from chat_state.stores.records import TenantPlaces


class PlaceStorage:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def get(self, id_: str) -> TenantPlaces | None:
        return next(iter(self._backend.get(PLACES, [id_])), None)

    def swap(self, id_: str, old: TenantPlaces | None, holders: str, ttl: float) -> bool:
        """Unless it is no longer ``old``. With no ``holders``, it is deleted."""
        row, times = PLACES.row(TenantPlaces(id_, nonce(), holders)), {"expires_at": ttl}
        guard = Has(PLACES, id_, (("version", "=", old.version),)) if old else Lacks(PLACES, id_)
        write: Write = (
            (Put if old else Add)(PLACES, row, times) if holders else Delete(PLACES, [id_])
        )
        return isinstance(self._backend.write([guard], [write]), Applied)

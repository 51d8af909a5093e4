"""Where a file's bytes are: in the channel's store, or in ``STORAGES["chat_state"]``."""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from functools import partial
from itertools import count
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from django.conf import settings
from django.core.files import File
from django.core.files.storage import Storage, storages

from chat_state.stores import encryption
from chat_state.stores.backend import ID, Applied, Backend, Delete, Get, Has, Put
from chat_state.stores.codec import dump, load_json, readable
from chat_state.stores.ids import digest
from chat_state.stores.kinds import FILE, FILE_PIECE
from chat_state.stores.records import FilePiece, StoredFile

ALIAS = "chat_state"
_PIECE = 256 * 1024


class StoreFiles(Storage):
    """The default storage. A name is the id of a file's record, which must exist."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def _save(self, name: str, content: "File[Any]") -> str:
        for number, piece in enumerate(_pieces_of(content)):
            record = FilePiece(_piece_id(name, number), dump(b64encode(piece).decode()))
            put = Put(FILE_PIECE, FILE_PIECE.row(record, file_id=name))
            if not isinstance(self._backend.write([Has(FILE, name)], [put]), Applied):
                break
        return name

    def _open(self, name: str, mode: str) -> "File[Any]":
        def pieces() -> Iterable[bytes]:
            for number in count():
                if not (found := self._backend.get(FILE_PIECE, [_piece_id(name, number)])):
                    return
                yield b64decode(load_json(found[0].value))

        return _spooled(pieces())

    def exists(self, name: str) -> bool:
        return bool(self._backend.find(Get(FILE_PIECE, [_piece_id(name, 0)])))

    def delete(self, name: str) -> None:
        if ids := [row[0] for row in self._backend.values(FILE_PIECE["parent"], (name,), ID)]:
            self._backend.apply(Delete(FILE_PIECE, ids))


def placed(file: StoredFile) -> StoredFile:
    """The file with a path, if the site has a storage for files.

    If encryption is on, the bytes there use a key that the file's record holds. So a rotation
    changes only the record.
    """
    if ALIAS not in settings.STORAGES:
        return file
    secret = encryption.new_key() if encryption.keys() else ""
    return file._replace(path=f"chat_state/{file.id[:2]}/{file.id}", secret=secret)


def save(backend: Backend, file: StoredFile, content: IO[bytes]) -> StoredFile:
    """Save the bytes, and return the file with the path that the storage has chosen."""
    if not file.path:
        StoreFiles(backend).save(file.id, content)
        return file
    if file.secret:
        key = encryption.parse(file.secret)
        content = _spooled(key.encrypt(piece) + b"\n" for piece in _pieces_of(content))
    with content:
        return file._replace(path=storages[ALIAS].save(file.path, content))


def read(backend: Backend, file: StoredFile) -> IO[bytes]:
    """A temporary copy of the bytes, which needs no connection.

    ``FileNotFoundError`` if incomplete.
    """
    if not file.path:
        copy = StoreFiles(backend).open(file.id)
    else:
        with storages[ALIAS].open(file.path) as stored:
            key = encryption.parse(readable(file.secret)) if file.secret else None
            copy = _spooled(map(key.decrypt, stored) if key else stored.chunks())
    if copy.size != file.size:
        copy.close()
        raise FileNotFoundError(file.id)
    return copy


def delete(backend: Backend, file: StoredFile) -> None:
    storages[ALIAS].delete(file.path) if file.path else StoreFiles(backend).delete(file.id)


def _piece_id(name: str, number: int) -> str:
    return digest(name, str(number))


def _pieces_of(content: IO[bytes]) -> Iterable[bytes]:
    return iter(partial(content.read, _PIECE), b"")


def _spooled(pieces: Iterable[bytes]) -> "File[Any]":
    copy = File(SpooledTemporaryFile(4 * _PIECE))  # noqa: SIM115
    for piece in pieces:
        copy.write(piece)
    copy.size = copy.tell()
    copy.seek(0)
    return copy

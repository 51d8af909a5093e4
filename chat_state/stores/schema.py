"""The terms in which a kind of record is declared. The declarations are in ``kinds``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Generic, Literal, TypeVar, get_type_hints

from chat_state.fields import escape, unescape
from chat_state.stores.codec import decrypt_or_mark, to_stored
from chat_state.stores.records import Conversation

R = TypeVar("R", bound=tuple[Any, ...])

Row = dict[str, Any]
"""A record's fields as a backend keeps them: content is encrypted, and text is escaped."""
Fields = tuple[str, ...]
Condition = tuple[str, Literal["=", "<=", ">", "in", "not in"], Any]
"""A field, a comparison and a value. Only ``=`` is true of None."""
Where = tuple[Condition, ...]

CONVERSATION_FIELDS = ("conversation_ref", "scope", "channel", "conversation")
"""The fields in which a record's ``conversation`` is kept."""


@dataclass(eq=False)
class Index:
    """Groups a kind's records by some fields, and orders each group.

    A record is left out if one of its ``by`` fields is empty, or if its ``order`` is None.
    """

    by: Fields = ()
    order: str = "id"
    is_numbered: bool = False
    """Whether ``Add`` sets the ``order`` field, to more than any other of the group has."""
    has_no_ties: bool = False
    """Whether ``order`` alone tells a group's records apart, which saves a database a sort."""
    lists_groups: bool = False
    """Whether ``Backend.groups`` can list this index's groups."""
    name: str = field(init=False)
    kind: "Kind[Any]" = field(init=False, repr=False)


@dataclass(eq=False)
class Kind(Generic[R]):
    """One kind of record. Encryption, rotation, export, erasure and sweeps follow from this.

    Three names of indexes have a meaning. ``conversation`` finds the records that go with an
    erased conversation, ``user`` those of an exported or erased user, and ``expiry`` those that a
    sweep removes.
    """

    name: str
    """The name is part of keys and of encrypted content, so it can never change."""
    record: type[R]
    model: str
    """The Django model that has a column for each field."""
    indexes: Mapping[str, Index] = field(default_factory=dict)
    extra_fields: Row = field(default_factory=dict)
    """Fields that are stored with the record and are not read with it, each with its default."""
    content: Fields = ()
    """The fields that hold what people have said. They are encrypted."""
    text: Fields = ()
    """The fields that may hold any string, as opposed to digests and JSON."""
    derived: Mapping[str, Fields] = field(default_factory=dict)
    """Fields to order by. Each has the value of the first of its sources that is not None."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The model's names for fields, where they differ."""
    one_per_conversation: bool = False
    """Whether a conversation has at most one such record, under the conversation's own id."""
    parent: "Kind[Any] | None" = None
    """The kind that owns this one. Deleting a parent deletes its group in the index ``parent``."""
    expires_if: Where = ()
    """What else must hold before a record that is past its ``expires_at`` is removed."""
    uses_ttl: bool = False
    """Whether a backend may expire a record with a TTL. It must be in no other index by then."""
    swept_as: str = ""
    """The name under which ``cleanup_expired`` sweeps and counts this kind. By default ``name``."""
    children: list["Kind[Any]"] = field(init=False, default_factory=list, repr=False)

    def __post_init__(self) -> None:
        record: Any = self.record
        types = get_type_hints(record)
        self._has_conversation = record._fields[0] == "conversation"
        own = record._fields[self._has_conversation :]
        self.fields: Fields = CONVERSATION_FIELDS * self._has_conversation + own
        self.text += ("channel", "conversation") * self._has_conversation
        self.blank: Row = {
            name: ""
            if types.get(name, str) in (str, Conversation)
            else record._field_defaults.get(name)
            for name in self.fields
        } | self.extra_fields
        """The value of each field that a stored record lacks."""
        self._no_values: Row = dict.fromkeys(self.fields)
        self.swept_as = self.swept_as or self.name
        self._texts, self._contents, self._flags = (
            [at for at, name in enumerate(self.fields) if name in names]
            for names in (self.text, self.content, [name for name in own if types[name] is bool])
        )
        self._id_of = itemgetter(self.fields.index("id")) if self.content else None
        for name, index in self.indexes.items():
            index.name, index.kind = name, self
        if self.parent:
            self.parent.children.append(self)

    def __getitem__(self, index: str) -> Index:
        return self.indexes[index]

    @property
    def capped_index(self) -> Index:
        """The index that ``Add.cap`` applies to: the first that ``is_numbered``."""
        return next(index for index in self.indexes.values() if index.is_numbered)

    def column(self, name: str) -> str:
        """The model's name for a field."""
        return self.columns.get(name, name)

    def order_of(self, index: Index) -> Fields:
        """The fields that order an index: the first that is not None counts. Empty means by id."""
        return () if index.order == "id" else self.derived.get(index.order, (index.order,))

    def label(self, id_: str, name: str) -> str:
        """The label encrypted with a field's content, so that it opens in no other record."""
        return f"{self.name}.{name}:{id_}"

    def row(self, record: R, **extra: Any) -> Row:
        values = record[0] + record[1:] if self._has_conversation else record
        row = self._no_values.copy()  # Filling this is quicker than growing a new one.
        row.update(zip(self.fields, values, strict=False), **extra)
        return self.to_stored(row["id"], row)

    def to_stored(self, id_: str, fields: Row) -> Row:
        """Encrypt and escape some of a record's fields, in place."""
        for name in self.content:
            if fields.get(name):
                fields[name] = to_stored(fields[name], self.label(id_, name))
        for name in self.text:
            if text := fields.get(name):
                fields[name] = escape(text)
        return fields

    def content_of(self, id_: str, name: str, stored: str) -> str:
        """Decrypt one content field. The result is ``Unreadable`` if no key opens it."""
        return decrypt_or_mark(
            unescape(stored) if name in self.text else stored, self.label(id_, name)
        )

    def load(self, found: Sequence[Any]) -> R:
        """The record, from what a query for its ``fields`` has found."""
        values = list(found[: len(self.fields)])
        for at in self._texts:
            values[at] = unescape(values[at])
        for at in self._flags:
            values[at] = bool(values[at])
        for at in self._contents:
            if values[at] and self._id_of:
                values[at] = decrypt_or_mark(
                    values[at], self.label(self._id_of(values), self.fields[at])
                )
        if self._has_conversation:
            values[: len(CONVERSATION_FIELDS)] = [Conversation(*values[: len(CONVERSATION_FIELDS)])]
        return tuple.__new__(self.record, values)

    def load_first(self, found: Sequence[Sequence[Any]]) -> R | None:
        return self.load(found[0]) if found else None

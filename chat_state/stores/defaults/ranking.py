"""Members in the order of their scores, as a B-tree, since the eleven methods cannot sort."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from typing import Any

from chat_state.stores.defaults.journal import Name, Transaction
from chat_state.stores.ids import nonce

Pair = list[Any]
"""A score and its member, as JSON gives them back."""
Node = list[list[Any]]
"""A leaf has pairs. Any other node has, for each child, a pair and then the child's name. None of
a child's own pairs is below that pair, unless it is the first child."""

# Every change rewrites a node of this size.
NODE_SIZE = 128
NEVER = float(2**53)
"""A time that JSON can hold, and that comes after all others."""
_ROOT = ""


class Ranking:
    def __init__(self, tx: Transaction, *name: str) -> None:
        self._tx, self._name = tx, ("tree", *name)

    def add(self, pair: Pair) -> None:
        """Insert the pair, unless it is there already."""
        path = self._path_to(pair)
        name, node = path.pop()
        if pair in node:
            return
        insort(node := [*node], pair)
        while len(node) > NODE_SIZE:
            left, right = node[: NODE_SIZE // 2], node[NODE_SIZE // 2 :]
            if path:
                self._put(name, left)
                name, parent = path.pop()
                at = _child_for(parent, pair) + 1
                node = [*parent[:at], self._new_child(right), *parent[at:]]
            else:
                node = [self._new_child(left), self._new_child(right)]
        self._put(name, node)

    def remove(self, pair: Pair) -> None:
        path = self._path_to(pair)
        name, node = path.pop()
        if pair not in node:
            return
        self._put(name, left := [other for other in node if other != pair])
        while path and not left:
            emptied, (name, node) = name, path.pop()
            self._put(name, left := [child for child in node if child[2] != emptied])

    def pairs(self, after: Pair | None = None, *, descending: bool = False) -> Iterator[Pair]:
        """The pairs in order, from just past ``after``."""
        return self._walk(_ROOT, after, descending)

    def _walk(self, name: str, after: Pair | None, descending: bool) -> Iterator[Pair]:
        node = self._get(name)
        if _is_leaf(node):
            if after:
                node = (
                    node[: bisect_left(node, after)]
                    if descending
                    else node[bisect_right(node, after) :]
                )
            yield from reversed(node) if descending else node
            return
        if after:
            at = _child_for(node, after)
            node = node[: at + 1] if descending else node[at:]
        for child in reversed(node) if descending else node:
            yield from self._walk(child[2], after, descending)

    def _path_to(self, pair: Pair) -> list[tuple[str, Node]]:
        path = [(_ROOT, node := self._get(_ROOT))]
        while not _is_leaf(node):
            name = node[_child_for(node, pair)][2]
            path.append((name, node := self._get(name)))
        return path

    def _new_child(self, node: Node) -> list[Any]:
        self._put(name := nonce(), node)
        return [*node[0][:2], name]

    def _get(self, name: str) -> Node:
        return self._tx.get(*self._node_name(name)) or []

    def _put(self, name: str, node: Node) -> None:
        self._tx.put(self._node_name(name), node or None)

    def _node_name(self, name: str) -> Name:
        return (*self._name, name)


def _is_leaf(node: Node) -> bool:
    return not (node and node[0][2:])


def _child_for(node: Node, pair: Pair) -> int:
    return bisect_right(node, pair, lo=1, key=lambda child: child[:2]) - 1

"""What a run needs to know of a graph's nodes and channels."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, proxy

from langgraph.channels import EphemeralValue, UntrackedValue
from langgraph.constants import END, START
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from chat_state.contrib.langgraph import middleware

Graph = Pregel[Any, Any, Any, Any]
OUTPUT = "structured_response"
_shapes: WeakKeyDictionary[Graph, "GraphInfo"] = WeakKeyDictionary()


class GraphInfo:
    def __init__(self, graph: Graph) -> None:
        self._graph = proxy(graph)
        nodes = {name: node.bound for name, node in graph.nodes.items()}
        self._tool_nodes = {name: n for name, n in nodes.items() if isinstance(n, ToolNode)}
        self.redactors = middleware.redactors_in(nodes)
        self._subgraphs = {
            name: GraphInfo.of(node)
            for name, node in nodes.items()
            if isinstance(node, Pregel) and "messages" in node.channels
        }
        self.state_keys = [
            key
            for key in graph.stream_channels_list
            if key not in ("messages", OUTPUT)
            and not isinstance(graph.channels[key], EphemeralValue | UntrackedValue)
        ]
        """The state keys that a checkpointer would keep from turn to turn, beside the messages."""

    @classmethod
    def of(cls, graph: Graph) -> "GraphInfo":
        return _shapes.get(graph) or _shapes.setdefault(graph, cls(graph))

    def shares_messages(self, namespace: str) -> bool:
        """Whether a namespace's messages become the graph's own.

        They do for the graph itself, and for a subgraph that is one of its nodes.
        """
        name, rest = _first_node(namespace)
        return not name or (name in self._subgraphs and self._subgraphs[name].shares_messages(rest))

    def schemas(self) -> dict[str, Any]:
        """Return the JSON schemas of the graph's and its subgraphs' tools, by name."""
        tools = (tool for node in self._tool_nodes.values() for tool in node.tools_by_name.values())
        own = {tool.name: _json_schema(tool.tool_call_schema) for tool in tools}
        return {n: s for each in self._subgraphs.values() for n, s in each.schemas().items()} | own

    def may_show(self, namespace: str) -> bool:
        """Whether the words of this task's model may be shown while they are written."""
        name, rest = _first_node(namespace)
        if name not in self._last_to_speak:
            return False
        return not rest or (name in self._subgraphs and self._subgraphs[name].may_show(rest))

    @cached_property
    def is_guarded(self) -> bool:
        """Whether a node could check the words of a model that calls tools, after it."""
        callers = {name for name, after in self._edges.items() if after & self._tool_nodes.keys()}
        callers |= {"model"} & self._edges.keys()
        callers |= {name for name, each in self._subgraphs.items() if each._tool_nodes}
        is_inner_guarded = any(each.is_guarded for each in self._subgraphs.values())
        return is_inner_guarded or not {*filter(self._may_judge, callers)} <= self._last_to_speak

    @cached_property
    def _edges(self) -> dict[str, set[str]]:
        """The nodes that may follow each node, with all that an undeclared route could reach."""
        edges: dict[str, set[str]] = {name: set() for name in self._graph.nodes}
        for edge in self._graph.get_graph().edges:
            edges.setdefault(edge.source, set()).add(edge.target)
        nodes = edges.keys() - {START}
        if builder := getattr(self._graph, "builder", None):
            # The drawing leaves out all that is behind an undeclared route. A node that declares no
            # way out may end the graph, or return a ``Command`` that goes anywhere.
            for name, after in edges.items():
                after.update([*_declared_after(builder, name, nodes)] or (*nodes, END))
        unreached = nodes.difference(*edges.values())
        for name in nodes:
            edges[name] = (edges[name] or {END}) | unreached
        return edges

    @cached_property
    def _last_to_speak(self) -> set[str]:
        """The nodes after which no other could refuse or change the answer."""
        return {
            name
            for name, node in self._graph.nodes.items()
            if self._may_judge(name)
            and not self._can_end_after_a_judge(name)
            and not middleware.wraps_with_a_judge(node.bound)
        }

    def _can_end_after_a_judge(self, speaker: str) -> bool:
        """Whether the graph can end through a later node that may refuse or change the answer.

        A path that leads back to ``speaker`` does not count, since that node then has the last
        word.
        """
        found = [(name, False) for name in self._edges[speaker]]
        for name, is_judged in found:
            if name == END and is_judged:
                return True
            if name not in (speaker, END):
                after = ((each, is_judged or self._may_judge(name)) for each in self._edges[name])
                found += {*after} - {*found}
        return False

    def _may_judge(self, name: str) -> bool:
        """Whether a node could refuse or change a model's answer."""
        node = self._graph.nodes.get(name)
        is_harmless = middleware.leaves_words_alone(name, node and node.bound)
        return not (is_harmless or name in self._tool_nodes)


def _declared_after(builder: Any, name: str, nodes: set[str]) -> Iterator[str]:
    """Yield the targets of a node's edges. A conditional one that names none may lead anywhere."""
    yield from (target for source, target in builder.edges if source == name)
    yield from (target for sources, target in builder.waiting_edges if name in sources)
    yield from getattr(builder.nodes.get(name), "ends", None) or ()
    for branch in builder.branches.get(name, {}).values():
        yield from (*nodes, END) if branch.ends is None else branch.ends.values()


def _first_node(namespace: str) -> tuple[str, str]:
    """Split a namespace such as "node:task|inner:task" into the outer node's name and the rest."""
    first, _, rest = namespace.partition("|")
    return first.partition(":")[0], rest


def _json_schema(schema: Any) -> Any:
    return schema if isinstance(schema, dict) else schema.model_json_schema()

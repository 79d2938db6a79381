"""Repairs names that ONNX Runtime can live with, but that Python or a second load cannot."""

import itertools
from collections.abc import Callable
from typing import Any

import onnx

from .traversal import bodies, defined_names, subgraphs


def decode(proto: onnx.ModelProto) -> None:
    """Protobuf gives a name that is not UTF-8 as bytes, and will not take it back. Its odd bytes become escapes."""

    def as_text(name: Any) -> str:
        return name.decode(errors="backslashreplace") if isinstance(name, bytes) else name

    for body in bodies(proto):
        odd_values = False
        for node in body.node:
            if isinstance(node.name, bytes):
                node.name = as_text(node.name)
            if any(isinstance(name, bytes) for name in (*node.input, *node.output)):
                odd_values = True
        if odd_values:
            _rename(body, as_text)


def remove_shadowing(graph: onnx.GraphProto) -> None:
    """ONNX Runtime may name a new value in a subgraph like one outside it, and then refuses the file that it saved."""
    taken = set().union(*map(defined_names, bodies(graph)))
    unused_names = (name for number in itertools.count() if (name := f"inner_{number}") not in taken)

    def visit(outer: onnx.GraphProto, visible: list[set[str]]) -> None:
        visible = [*visible, defined_names(outer)]
        for inner in (inner for node in outer.node for inner in subgraphs(node)):
            outputs = [name for node in inner.node for name in node.output]
            renamed = {name: next(unused_names) for name in outputs if any(name in names for names in visible)}
            if renamed:
                _rename(inner, lambda name, renamed=renamed: renamed.get(name, name))  # type: ignore[misc]
            visit(inner, visible)

    visit(graph, [])


def _rename(root: Any, new_name: Callable[[str], str]) -> None:
    """The values in and below a graph or function."""
    for body in bodies(root):
        lists = [names for node in body.node for names in (node.input, node.output)]
        if isinstance(body, onnx.FunctionProto):
            lists += [body.input, body.output]
        else:
            for value in (*body.input, *body.output, *body.initializer, *body.value_info):
                value.name = new_name(value.name)
        for names in lists:
            names[:] = map(new_name, list(names))

"""Widens odd channel counts around our activations, so that ONNX Runtime can use its blocked convolutions there.

Pruned networks have counts such as 13 or 103, and ONNX Runtime blocks only multiples of 4. The added channels repeat
existing ones, and the next convolution splits its weights between the twins. Zero weights would turn an infinity
into NaN; this way only the order of a sum changes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ..models import spellings
from ..models.scope import Node, Scope, attributes, is_standard
from ..models.site import Site

MULTIPLE = 4


@dataclass
class _Chain:
    """From a convolution, through nodes that treat each channel alone, to the convolutions that mix them again."""

    nodes: list[Node]
    sites: list[Site] = field(default_factory=list)
    ends: list[Node] = field(default_factory=list)


def pad_channels(scope: Scope, sites: list[Site]) -> list[Site]:
    """Returns the sites whose slopes were widened or whose channels changed; they must be written anew."""
    by_input, changed = {site.x: site for site in sites if site.scope is scope}, []
    for node in scope.nodes:
        shape = scope.type(node.input[1]).shape if is_standard(node, "Conv") and len(node.input) > 1 else None
        channels = shape[0] if shape and len(shape) == 4 else None
        if isinstance(channels, int) and channels > MULTIPLE and channels % MULTIPLE and _group(node) == 1:
            chain = _follow(scope, node, channels, by_input)
            # The gain is in depthwise convolutions. For others the added work costs as much as it saves.
            if (
                chain
                and chain.sites
                and any(_group(part) > 1 for part in chain.nodes)
                and _widen(scope, chain, channels)
            ):
                changed += chain.sites
    return changed


def _group(conv: Node) -> int:
    return attributes(conv).get("group", 1)


def are_per_channel(values: Iterable[np.ndarray], channels: int) -> bool:
    return all(value.shape in ((channels, 1, 1), (1, channels, 1, 1)) for value in values)


def _follow(scope: Scope, first: Node, channels: int, by_input: dict[str, Site]) -> _Chain | None:
    chain, name = _Chain([first]), first.output[0]
    while name not in scope.outputs:
        readers, site = scope.consumers[name], by_input.get(name)
        if all(is_standard(node, "Conv") and _group(node) == 1 and name not in node.input[1:] for node in readers):
            chain.ends = readers
            return chain
        if site and _follows_channels(site, readers, channels):
            chain.sites.append(site)
            name = site.y
        elif len(readers) == 1 and readers[0].input[0] == name and _keeps_channels(scope, readers[0], channels):
            chain.nodes.append(readers[0])
            name = readers[0].output[0]
        else:
            break
    return None


def _follows_channels(site: Site, readers: list[Node], channels: int) -> bool:
    is_only_reader = all(any(reader is node for node in site.nodes) for reader in readers)
    can_be_written = site.is_custom or spellings.can_write(site.entry.activation, site.scope.opset)
    are_constants_fit = site.has_only_constant_operands and are_per_channel(site.constants.values(), channels)
    return is_only_reader and can_be_written and are_constants_fit


def _keeps_channels(scope: Scope, node: Node, channels: int) -> bool:
    if is_standard(node, "Conv"):
        return _group(node) == channels and (scope.type(node.input[1]).shape or [0])[0] == channels
    return is_standard(node, "BatchNormalization", "MaxPool", "AveragePool", "Relu") and len(node.output) == 1


def _widen(scope: Scope, chain: _Chain, channels: int) -> bool:
    places = [(node, at) for node in chain.nodes for at in range(1, len(node.input)) if node.input[at]]
    own, mixing = (
        [scope.constant(node.input[at]) for node, at in each] for each in (places, [(end, 1) for end in chain.ends])
    )
    values = [value for value in own if value is not None and value.shape[:1] == (channels,)]
    weights = [
        value for value in mixing if value is not None and value.shape[1:2] == (channels,) and np.isfinite(value).all()
    ]
    # Weights behind a DequantizeLinear must stay there, or the convolution is no longer a quantised one.
    stored = all(scope.is_stored(node.input[1]) for node in (chain.nodes[0], *chain.ends))
    if len(values) < len(own) or len(weights) < len(mixing) or not stored:
        return False
    added = -channels % MULTIPLE
    twins = np.r_[:channels, :added]
    for (node, at), value in zip(places, values, strict=True):
        node.input[at] = scope.add_constant(node.input[at], value[twins])
    for end, value in zip(chain.ends, weights, strict=True):
        shared = value[:, twins]
        shared[:, channels:] /= 2
        shared[:, :added] -= shared[:, channels:]
        end.input[1] = scope.add_constant(end.input[1], shared)
    for node in chain.nodes:
        for attribute in node.attribute:
            if attribute.name == "group" and attribute.i > 1:
                attribute.i += added
    for site in chain.sites:
        site.operands = {role: value.reshape(-1, 1, 1)[twins] for role, value in site.constants.items()}
    for node in (*chain.nodes, *(node for site in chain.sites for node in site.nodes)):
        scope.forget_shape(node.output[0])
    return True

"""Judges each activation in a model twice: on the tensors that reach it, and on a probe of hard values.

A node is always compared with the reference on its own actual input, so no inherited error is counted against it.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..build import host
from ..definitions.element_types import element_code
from ..models import finder
from ..models.loading import Model
from ..models.scope import Scope
from ..models.site import Site
from ..ort import runtime
from ..ort.taps import Taps
from ..progress import track
from .accuracy import judge
from .cases import hard_values
from .inputs import Feed
from .report import SKIPPED, UNPROVEN, Check
from .suite import call
from .verdicts import FUNCTION_BODY, GRAPH_FORM, NOTHING, OUR_BOUNDS, STOCK, Standard, Verdict

OURS = "onnx-act"
REAL, GENERATED, PROBE = "real inputs", "generated inputs", "probe"
NO_ACTIVATION = "has no activation to check"
MAX_VISITS = 100
"""Of a node in a loop."""
PROBE_ELEMENTS = 1 << 13


def sites_of(root: Scope) -> list[Site]:
    whole = finder.whole_export(root)
    return [whole] if whole else finder.find(root)


def tapped_names(site: Site) -> list[str]:
    return [*site.free_inputs.values(), *site.outputs]


def split_tapped(site: Site, arrays: list[np.ndarray]) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """A tap's arrays as the entry's inputs and outputs."""
    count = len(site.free_inputs)
    return dict(zip(site.free_inputs, arrays, strict=False)) | site.constants, arrays[count:]


def check_nodes(
    model: Model, feeds: list[Feed], provider: str, max_ulp: float | None, generated: bool
) -> Iterator[Check]:
    root, inputs = Scope.of(model.copy()), GENERATED if generated else REAL
    judges = [_Judge(site, provider, max_ulp, inputs) for site in sites_of(root)]
    host.prepare([judge.site.entry for judge in judges])
    probes = [_probe_model(judge.site) for judge in judges]  # before the taps change the graph
    taps = Taps(root)
    for each in judges:
        taps.add(each.site.scope, each.site.nodes[-1], tapped_names(each.site), each.visit)
    taps.run(feeds, provider)
    if not judges:
        yield Check(model.label, "model", provider, inputs, UNPROVEN, message=NO_ACTIVATION)
    for each, probe in track(list(zip(judges, probes, strict=True)), "probing"):
        each.probe(probe)
        yield from each.checks(model.label)


class _Judge:
    def __init__(self, site: Site, provider: str, max_ulp: float | None, inputs: str) -> None:
        self.inputs = inputs
        self.site, self.provider, self.visits = site, provider, 0
        self.name = f"{site.label} [{site.entry.name}]"
        self.broadcasts = {name: site.constants.get(name) for name in site.entry.signature.broadcasts}
        """As last seen. None for one that is computed, and that no input has reached."""
        stock = GRAPH_FORM if site.is_whole_export else FUNCTION_BODY if site.is_custom else STOCK
        self.stock_name = f"ONNX Runtime {provider.removesuffix('ExecutionProvider')}"
        self.standards: dict[str, Standard] = {
            self.stock_name: stock.held_to(max_ulp),
            OURS: OUR_BOUNDS.held_to(max_ulp),
        }
        self.verdicts: dict[tuple[str, str], Verdict] = {}

    def visit(self, arrays: list[np.ndarray]) -> None:
        self.visits += 1
        if self.visits <= MAX_VISITS:
            tensors, outputs = split_tapped(self.site, arrays)
            for name in self.broadcasts:
                self.broadcasts[name] = np.array(tensors[name])
                self.site.check_shapes(name, tensors[name].shape, tensors["x"].shape)
            self._judge(self.inputs, tensors, outputs)

    def probe(self, model: onnx.ModelProto) -> None:
        site, entry = self.site, self.site.entry
        broadcasts = {
            name: np.array([0.25, -2]).astype(site.type_of(name)) if seen is None else seen
            for name, seen in self.broadcasts.items()
        }
        values = np.arange(256, dtype=np.uint8).view(entry.dtype) if entry.quantized else hard_values(entry.dtype)
        shapes = [value.shape for value in broadcasts.values()]
        if site.is_spelled_out:  # a constant counts as one number if all of its values are equal, but keeps its shape
            shapes += [tuple(tensor.dims) for tensor in model.graph.initializer]
        x = _spread(values, np.broadcast_shapes(*shapes), model)
        others = [name for name in entry.signature.elements if name != "x"]
        tensors = {name: np.roll(x, 3 + 4 * at) for at, name in enumerate(others)} | {"x": x} | broadcasts
        feed = {name: tensors[role] for role, name in site.free_inputs.items()}
        # One value may be two of the node's inputs.
        tensors |= {role: feed[name] for role, name in site.free_inputs.items()}
        session = runtime.session(model.SerializeToString(), runtime.options(threads=1), self.provider)
        self._judge(PROBE, tensors, runtime.run(session, feed))

    def _judge(self, inputs: str, tensors: dict[str, np.ndarray], stock_outputs: list[np.ndarray]) -> None:
        entry, params = self.site.entry, self.site.params
        count = len(entry.signature.element_outputs)
        sums = zip(stock_outputs[count:], self.broadcasts, strict=False)
        stock_outputs = stock_outputs[:count] + [total.reshape(tensors[name].shape) for total, name in sums]
        for runner, outputs in ((self.stock_name, stock_outputs), (OURS, call(entry, tensors, params))):
            verdict = judge(entry, tensors, params, outputs, self.standards[runner])
            self.verdicts[runner, inputs] = verdict.merge(self.verdicts.get((runner, inputs), NOTHING))

    def checks(self, subject: str) -> Iterator[Check]:
        for runner in self.standards:
            check = partial(Check.of, subject, self.name, runner)
            real = self.verdicts.get((runner, self.inputs), NOTHING)
            if real.witness or not real.ok:
                yield check(self.inputs, real)
            else:
                yield Check(subject, self.name, runner, self.inputs, SKIPPED, message="these inputs bring it no values")
            yield check(PROBE, self.verdicts[runner, PROBE])


def _probe_model(site: Site) -> onnx.ModelProto:
    """The site's own nodes alone, on inputs of any shape."""
    scope, free = site.scope, site.free_inputs
    defined = {name for node in site.nodes for name in node.output} | set(free.values())
    constants = {
        name: scope.constant(name) for node in site.nodes for name in node.input if name and name not in defined
    }
    types = {name: site.type_of(role) for role, name in free.items()}
    graph = helper.make_graph(
        site.nodes,
        "probe",
        [helper.make_tensor_value_info(name, element_code(dtype), None) for name, dtype in types.items()],
        [onnx.ValueInfoProto(name=name) for name in site.outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items() if value is not None],
    )
    proto = scope.model.proto
    called = {(node.domain, node.op_type) for node in site.nodes}
    for function in proto.functions:  # a fused region's calls those of its activations
        if (function.domain, function.name) in called:
            called.update((node.domain, node.op_type) for node in function.node)
    functions = [function for function in proto.functions if (function.domain, function.name) in called]
    return onnx.ModelProto(
        ir_version=max(proto.ir_version, 4), opset_import=proto.opset_import, functions=functions, graph=graph
    )


def _spread(values: np.ndarray, channel_shape: tuple[int, ...], model: onnx.ModelProto) -> np.ndarray:
    """Along a new first axis, shifted from one channel to the next so that a few rows still hold every value."""
    rank = max([len(channel_shape), *(len(tensor.dims) for tensor in model.graph.initializer)])
    count = int(np.prod(channel_shape))
    rows = (
        len(values)
        if values.itemsize == 1 and count <= 4096
        else max(2, min(len(values), PROBE_ELEMENTS // max(count, 1)))
    )
    index = np.arange(rows)[:, None] + np.arange(count) * rows
    return values[index % len(values)].reshape((rows,) + (1,) * (rank - len(channel_shape)) + channel_shape)

"""Reads from ONNX Runtime's profile what each activation costs there."""

import json
import re
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ..models import elementwise
from ..models.loading import Model
from ..models.scope import Scope, is_standard
from ..models.site import Site
from ..models.traversal import CONTROL_FLOW
from ..ort import runtime, stock
from ..validation.inputs import Feed

OTHER, NAMELESS = -1, -2
"""In place of a site's number. The second is for element-wise nodes that ONNX Runtime made and named itself."""
PROFILED_RUNS = 7
OUR_NAME = re.compile(r"onnx-act#(-?\d+)#")


class NodeTime(NamedTuple):
    name: str
    op_type: str
    seconds: float


def profile(root: Scope, sites: list[Site], feed: Feed) -> dict[int, float]:
    """Seconds per run, by a site's number. The nodes are renamed for that."""
    # The profile goes by names, and escapes none. ONNX Runtime passes a name on to most nodes that it derives.
    owners = {id(node): number for number, site in enumerate(sites) for node in site.nodes}
    for at, node in enumerate(node for scope in root.walk() for node in scope.nodes):
        node.name = f"onnx-act#{owners.get(id(node), OTHER)}#{at}"
    runs: list[dict[int, float]] = []
    for run in node_times(root.model, feed):
        runs.append(defaultdict(float))
        for node_time in run:
            runs[-1][_owner(node_time)] += node_time.seconds
    return {key: statistics.median(run[key] for run in runs) for key in list(runs[0])}


def node_times(model: Model, feed: Feed) -> list[list[NodeTime]]:
    """For each of a few runs in stock ONNX Runtime, on one thread."""
    with tempfile.TemporaryDirectory() as folder:
        settings = runtime.options(threads=1)
        settings.enable_profiling, settings.profile_file_prefix = True, str(Path(folder, "profile"))
        session = runtime.session(model.proto.SerializeToString(), settings, folder=model.folder)
        for _ in range(PROFILED_RUNS):
            runtime.run(session, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
    runs: list[list[NodeTime]] = [[]]
    for event in events:
        if event["name"] == "model_run":
            runs.append([])
        elif event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in CONTROL_FLOW:
            runs[-1].append(NodeTime(event["name"], event["args"]["op_name"], event["dur"] / 1e6))
    return runs[:-1] or runs  # a profile that is full ends within a run


def by_site(seconds: dict[int, float], sites: list[Site], sizes: list[int]) -> list[float]:
    """Where ONNX Runtime has expanded or merged the nodes of sites, those share the nameless time by their sizes."""
    sharing = {at: size for at, size in enumerate(sizes) if at not in seconds and not _is_in_a_neighbour(sites[at])}
    per_element = seconds.get(NAMELESS, 0) / max(sum(sharing.values()), 1)
    return [seconds.get(at, per_element * sharing.get(at, 0)) for at in range(len(sites))]


def _owner(node: NodeTime) -> int:
    if found := OUR_NAME.search(node.name):
        return int(found[1])
    is_element_wise = node.op_type in elementwise.OP_TYPES or node.op_type in elementwise.RUNTIME_ACTIVATIONS
    return NAMELESS if is_element_wise else OTHER


def _is_in_a_neighbour(site: Site) -> bool:
    habits, producer = stock.habits(site), site.scope.producers.get(site.x)
    follows_convolution = is_standard(producer, "Conv", "BatchNormalization") and site.entry.dtype == "float32"
    return habits.always_fused or (habits.fused_after_convolution and follows_convolution)

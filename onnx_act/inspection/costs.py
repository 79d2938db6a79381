"""Reads from ONNX Runtime's profile what each activation costs there."""

import json
import re
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from ..models import elementwise
from ..models.scope import Scope, is_standard
from ..models.site import Site
from ..models.traversal import CONTROL_FLOW
from ..ort import runtime, stock
from ..validation.inputs import Feed

OTHER, NAMELESS = -1, -2
"""In place of a site's number. The second is for element-wise nodes that ONNX Runtime made and named itself."""
PROFILED_RUNS = 7
OUR_NAME = re.compile(r"onnx-act#(-?\d+)#")


def profile(root: Scope, sites: list[Site], feed: Feed) -> dict[int, float]:
    """Seconds per run, by a site's number. The nodes are renamed for that."""
    # The profile goes by names, and escapes none. ONNX Runtime passes a name on to most nodes that it derives.
    owners = {id(node): number for number, site in enumerate(sites) for node in site.nodes}
    for at, node in enumerate(node for scope in root.walk() for node in scope.nodes):
        node.name = f"onnx-act#{owners.get(id(node), OTHER)}#{at}"
    with tempfile.TemporaryDirectory() as folder:
        settings = runtime.options(threads=1)
        settings.enable_profiling, settings.profile_file_prefix = True, str(Path(folder, "profile"))
        session = runtime.session(root.model.proto.SerializeToString(), settings, folder=root.model.folder)
        for _ in range(PROFILED_RUNS):
            runtime.run(session, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
    runs: list[dict[int, float]] = [defaultdict(float)]
    for event in events:
        if event["name"] == "model_run":
            runs.append(defaultdict(float))
        elif event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in CONTROL_FLOW:
            runs[-1][_owner(event["name"], event["args"]["op_name"])] += event["dur"] / 1e6
    return {key: statistics.median(run[key] for run in runs[:-1] or runs) for key in list(runs[0])}


def by_site(seconds: dict[int, float], sites: list[Site], sizes: list[int]) -> list[float]:
    """Where ONNX Runtime has expanded or merged the nodes of sites, those share the nameless time by their sizes."""
    sharing = {at: size for at, size in enumerate(sizes) if at not in seconds and not _is_in_a_neighbour(sites[at])}
    per_element = seconds.get(NAMELESS, 0) / max(sum(sharing.values()), 1)
    return [seconds.get(at, per_element * sharing.get(at, 0)) for at in range(len(sites))]


def _owner(name: str, op_type: str) -> int:
    if found := OUR_NAME.search(name):
        return int(found[1])
    is_element_wise = op_type in elementwise.OP_TYPES or op_type in elementwise.RUNTIME_ACTIVATIONS
    return NAMELESS if is_element_wise else OTHER


def _is_in_a_neighbour(site: Site) -> bool:
    habits, producer = stock.habits(site), site.scope.producers.get(site.x)
    follows_convolution = is_standard(producer, "Conv", "BatchNormalization") and site.entry.dtype == "float32"
    return habits.always_fused or (habits.fused_after_convolution and follows_convolution)

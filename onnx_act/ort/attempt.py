"""The attempt to load a faster version of a model. Any step may fail, and the session then loads the original.

ONNX Runtime optimises the model first, with every activation in standard operators. Our kernels then take over the
element-wise nodes that it has left, and the result is loaded as it is. That graph suits one processor, so it is never
kept.
"""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnx_act_kernels import processors
from onnx_act_kernels.errors import InputError

from ..build import session_library
from ..definitions.activation import DOMAIN
from ..models import external_data, names
from ..models.loading import Model, open_without_weights, read_without_weights
from ..models.saving import save
from ..models.scope import Scope
from ..models.traversal import weight_bytes
from . import compatibility, metadata, options, portability, runtime
from .decisions import Decision
from .library import for_model, get_library_path
from .swapping import Swap
from .unblocking import block_size

SIDE_FILE = "session.optimized_model_external_initializers_file_name"
MEMORY_STATISTICS = "session.collect_node_memory_stats_to_file"
HAS_LIBRARY = f"{DOMAIN}.registered"
SIDE_FILE_FROM_BYTES = 1 << 30
"""A saved graph must stay under protobuf's 2 GB. Putting the caller's options back afterwards logs a warning."""
Load = Callable[[str | bytes, ort.SessionOptions], None]


class Attempt:
    def __init__(
        self, source: str | bytes, given: ort.SessionOptions | None, disabled_optimizers: Iterable[str], load: Load
    ) -> None:
        self._source, self._given, self._load = source, given, load
        self._disabled_optimizers = set(disabled_optimizers)
        self._swap: Swap | None = None
        self.decisions: list[Decision] = []
        self.shapes: metadata.Shapes | None = None
        """As stock reports them, if a rewritten graph was loaded."""

    def load_faster(self, on_cpu: bool) -> bool:
        """Returns False, with nothing loaded, if the caller's model is best as it is."""
        if self._is_runtime_format():
            return self._load_runtime_format()
        if options.entry(self._given, MEMORY_STATISTICS):
            raise InputError(f"{MEMORY_STATISTICS} writes beside the model, and ours would be a temporary one")
        model = self._open()
        if not on_cpu:
            self._swap = Swap(model)
            self.leave_all("another provider has the whole model")
            portability.remove_our_nodes(model)
            return self._load_if_edited(model)
        stock_needs_edits = model.edited  # unlike the next one, which only serves the rewrite
        compatibility.inline_functions(model)
        if options.entry(self._given, HAS_LIBRARY):  # options keep their first, which may lack this model's kernels
            portability.supply_missing_kernels(Scope.of(model))
        self._swap = Swap(model, self._lifting_threads())
        if self._swap.may_gain:
            self._load_swapped(self._swap)
            return True
        self.decisions = self._swap.decisions_to_leave()
        if stock_needs_edits or portability.has_our_nodes(model):  # such as gradients, which the rewrite leaves
            self._load_model(model, _libraries(model))
            return True
        return False

    def load_without_library(self) -> bool:
        """For a model that stock refuses: its versions and types are mended in standard operators, if that is all."""
        model = self._open()
        compatibility.inline_functions(model)
        portability.supply_missing_kernels(Scope.of(model))
        portability.remove_our_nodes(model)
        return self._load_if_edited(model)

    def leave_all(self, reason: str) -> None:
        self.decisions = self._swap.decisions_to_leave(reason) if self._swap else []

    def _lifting_threads(self) -> int | None:
        """Those that a convolution is split over, or None if the session will not use the blocked layout."""
        level = options.setting(self._given or ort.SessionOptions(), "graph_optimization_level")
        is_off = level.value <= ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED.value
        if is_off or "NchwcTransformer" in self._disabled_optimizers or block_size() == 1:
            return None
        return (options.setting(self._given, "intra_op_num_threads") if self._given else 0) or processors.usable()

    def _open(self) -> Model:
        model = open_without_weights(self._source, options.entry(self._given, runtime.EXTERNAL_DATA_FOLDER))
        compatibility.make_loadable(model)
        return model

    def _is_runtime_format(self) -> bool:
        if stated := options.entry(self._given, options.LOAD_FORMAT):
            return stated == "ORT"
        if isinstance(self._source, bytes):
            return self._source[4:8] == b"ORTM"
        return self._source.lower().endswith(".ort")

    def _load_runtime_format(self) -> bool:
        """Such a file is final, so all that it can need from us is the library."""
        content = self._source if isinstance(self._source, bytes) else Path(self._source).read_bytes()
        if DOMAIN.encode() not in content:
            return False
        del content
        with options.borrowed(self._given, libraries=[get_library_path()]) as settings:
            self._load(self._source, settings)
        return True

    def _load_if_edited(self, model: Model) -> bool:
        if model.edited:
            self._load_model(model, libraries=())
        return model.edited

    def _load_model(self, model: Model, libraries: Sequence[str]) -> None:
        source, entries = self._for_runtime(model)
        with options.borrowed(self._given, entries, libraries) as settings:
            self._load(source, settings)

    def _for_runtime(self, model: Model) -> tuple[str | bytes, dict[str, str]]:
        """What to give ONNX Runtime, and the entries that it needs in its options for that."""
        if not model.edited:
            return self._source, {}
        if model.is_skimmed:
            return model.copy().self_contained().SerializeToString(), {}
        entries = {runtime.EXTERNAL_DATA_FOLDER: str(model.folder)} if model.folder else {}
        return model.proto.SerializeToString(), entries

    def _load_swapped(self, swap: Swap) -> None:
        model = swap.model
        if self._given and (overridden := options.overridden_initializers(self._given, model.proto)):
            model.overridden = overridden
            self._swap = swap = Swap(model, swap.lifting_threads)
            if swap.adds_casts_to_broadcasts:  # folding such a Cast would fix the file's slope in place of the options'
                self._disabled_optimizers.add("ConstantFolding")
        had_our_nodes = portability.has_our_nodes(model)
        swap.prepare()
        libraries = _libraries(model)
        is_saved = self._given and options.setting(self._given, "optimized_model_filepath")
        stock_shapes = None
        if is_saved or had_our_nodes or swap.may_change_shapes:  # now, before the options have our library
            stock_shapes = self._load_as_stock(model, libraries)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "optimized.onnx")
            shapes = self._save_optimized(swap, libraries, path)
            if stock_shapes is None and model.edited and not shapes.are_as_declared(model.proto):
                stock_shapes = self._load_as_stock(model, libraries)
            optimized = Model(read_without_weights(path, model.label), model.label, path.parent)
            optimized.overridden = model.overridden
            names.decode(optimized.proto)
            decisions = swap.finish(optimized)
            inside = [tensor for tensor in optimized.external_tensors() if external_data.location(tensor) == path.name]
            external_data.copy_to_file(inside, path.parent, path.with_name("changed.data"))
            path.write_bytes(optimized.proto.SerializeToString())
            entries = self._entries_for(path.parent)
            # ONNX Runtime plans as if a PRelu kept x's shape, and only luck keeps it from reusing too small a buffer.
            planning = {"enable_mem_reuse": False} if swap.has_doubtful_broadcast else {}
            libraries.append(session_library.path())
            with options.as_written(self._given, entries, libraries, **planning) as settings:
                self._load(str(path), settings)
        self.decisions, self.shapes = decisions, stock_shapes or shapes

    def _entries_for(self, folder: Path) -> dict[str, str]:
        """For a model of ours whose external data is in that folder, whichever one the caller's options name."""
        is_named = options.entry(self._given, runtime.EXTERNAL_DATA_FOLDER)
        return {runtime.EXTERNAL_DATA_FOLDER: str(folder)} if is_named else {}

    def _load_as_stock(self, model: Model, libraries: Sequence[str]) -> metadata.Shapes:
        """For the shapes that stock infers, and the file that it writes to the caller's `optimized_model_filepath`."""
        with suppress(*runtime.FAILURES):
            return self._try_out(self._source, {}, libraries=())
        return self._try_out(*self._for_runtime(model), libraries)  # only our version loads

    def _save_optimized(self, swap: Swap, libraries: Sequence[str], path: Path) -> metadata.Shapes:
        model = swap.model
        needs_side_file = weight_bytes(model.proto) > SIDE_FILE_FROM_BYTES or options.entry(self._given, SIDE_FILE)
        if model.folder and (model.is_skimmed or not needs_side_file):
            # ONNX Runtime's saved graph then points at the same copy, for each weight that it has not changed.
            save(model, path.with_name("prepared.onnx"))
            source: str | bytes = str(path.with_name("prepared.onnx"))
            entries = self._entries_for(path.parent)
        else:
            source, entries = self._for_runtime(model)
        if needs_side_file:
            entries[SIDE_FILE] = "optimized.data"
        if options.entry(self._given, options.SAVE_FORMAT):
            entries[options.SAVE_FORMAT] = "ONNX"
        if not self._given:
            entries["session.disable_prepacking"] = "1"
        return self._try_out(source, entries, libraries, swap.unwanted_optimizers, optimized_model_filepath=str(path))

    def _try_out(
        self,
        source: str | bytes,
        entries: dict[str, str],
        libraries: Sequence[str],
        disabled: Iterable[str] = (),
        **settings: Any,
    ) -> metadata.Shapes:
        """Load a session only for the graph that it saves, and for its shapes."""
        optimizers = self._disabled_optimizers.union(disabled)
        with options.borrowed(self._given, entries, libraries, **options.QUIET_TRIAL, **settings) as borrowed:
            trial = runtime.StockSession(
                source, borrowed, [runtime.CPU], disabled_optimizers=optimizers, enable_fallback=False
            )
        return metadata.Shapes.of(trial)


def _libraries(model: Model) -> list[str]:
    return [for_model(model)] if portability.has_our_nodes(model) else []

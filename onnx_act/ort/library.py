"""Chooses the operators that a custom-op library needs."""

from collections.abc import Iterable

from ..build import operators
from ..definitions.activation import DOMAIN, Entry
from ..definitions.catalogue import entries
from ..models import finder
from ..models.loading import Model, Source, open_model
from ..models.traversal import all_nodes


def get_library_path(model: Source | None = None) -> str:
    """The ONNX Runtime custom-op library for this machine, for `SessionOptions.register_custom_ops_library`.

    It has every catalogue activation. Given a model, it has what that model needs, a user's own activations too.
    """
    return for_entries(entries()) if model is None else for_model(open_model(model))


def for_model(model: Model) -> str:
    """With what the model's `onnx_act` nodes need."""
    known = finder.custom_entries(model.proto)
    used = {node.op_type for node in all_nodes(model.proto) if node.domain == DOMAIN}
    needed = [known[op_type] for op_type in sorted(used) if op_type in known]
    return for_entries(
        dict.fromkeys(needed or entries(["relu"], ["forward"], ["float32"]))
    )  # a library cannot be empty


def for_entries(chosen: Iterable[Entry]) -> str:
    return str(operators.for_host(tuple(chosen)))

"""Chooses the operators that a custom-op library needs."""

from collections.abc import Iterable

from ..build import operators
from ..definitions.activation import DOMAIN, Entry
from ..definitions.catalogue import ROWS, entries
from ..models import finder
from ..models.loading import Model, Source, open_model
from ..models.traversal import all_nodes
from .stock import REPLACED

REPLACEMENTS = [row for row in ROWS if row.operator and row.operator.op_type in REPLACED]


def get_library_path(model: Source | None = None) -> str:
    """The ONNX Runtime custom-op library for this machine, for `SessionOptions.register_custom_ops_library`.

    It has every catalogue activation. Given a model, it has what that model needs, a user's own activations too.
    """
    return for_entries(entries()) if model is None else for_model(open_model(model))


def for_model(model: Model) -> str:
    """With what the model's own nodes need, and with all that a rewrite may put in."""
    known = finder.custom_entries(model.proto)
    used = {node.op_type for node in all_nodes(model.proto) if node.domain == DOMAIN}
    others = [known[op_type].activation for op_type in sorted(used) if op_type in known]
    return for_entries(entries([*REPLACEMENTS, *others]))


def for_entries(chosen: Iterable[Entry]) -> str:
    return str(operators.for_host(tuple(chosen)))

"""An entry's exact results, from the reference."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import reference
from ..definitions.activation import Entry
from ..reference import interpreter

Wide = Mapping[str, np.ndarray]
"""Every input and parameter, in the reference's wide type. The tensors all have the shape of x."""


def per_element(entry: Entry, given: Wide) -> list[np.ndarray]:
    """One array for each output. For a summed output, it holds the terms."""
    if user_graph := entry.activation.user_graph:
        if entry.backward:
            return interpreter.gradient_terms(user_graph.formula, given)
        return [interpreter.forward(user_graph.formula, given)]
    results = getattr(reference, entry.function).__wrapped__(**given)
    parts = results if isinstance(results, tuple) else (results,)
    return [part.astype(given["x"].dtype, copy=False) for part in parts]


def codes(entry: Entry, given: Mapping[str, Any]) -> np.ndarray:
    """For a quantised entry, from its inputs as they are."""
    user_graph = entry.activation.user_graph
    if user_graph is None:
        return reference.quantized(entry.activation.name, **given)
    return reference.quantized(lambda **real: interpreter.run(user_graph.formula, real)[0], **given)

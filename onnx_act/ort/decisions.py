"""The record of what was done with an activation."""

from typing import NamedTuple


class Decision(NamedTuple):
    node: str
    """Its name or, if it has none, its output's."""
    kernel: str
    """The activation and its type, such as `prelu_f32`."""
    changed: bool
    reason: str

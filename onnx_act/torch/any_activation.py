"""A layer for any activation: a user's own, or one of the catalogue by its name."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onnx_act_kernels.errors import InputError, InputTypeError

from ..arrays.strides import real_numbers
from ..definitions.catalogue import Named, find
from . import calls, kernels


class Activation(nn.Module):
    """`values` are the activation's broadcast inputs and scalar parameters, by name.

    A tensor becomes a learnable parameter, and a number or a value stored in the graph stays fixed.
    An input that is given no value here, and has
    none in the graph, is an argument of `forward`. With `axis`, one-dimensional inputs lie along that axis.
    """

    def __init__(self, activation: Named, /, *, axis: int | None = None, **values: Any) -> None:
        super().__init__()
        definition = find(activation)
        user_graph = definition.user_graph
        required = user_graph.required if user_graph else definition.elements
        if missing := [name for name in definition.defaults if name in required and name not in values]:
            raise InputError(f"{definition.name} needs a value for {' and '.join(missing)}")
        for name, initial in definition.broadcasts.items():
            if name in values:
                self._hold(name, values.pop(name))
            elif name not in required:
                # An exporter may have folded a stored tensor from another, and then it must not be learned.
                self._hold(name, initial if user_graph else torch.tensor(initial))
        if learnable := [name for name in definition.defaults if isinstance(values.get(name), Tensor)]:
            raise InputTypeError(f"{learnable[0]} is a scalar parameter, which has no gradient; give it as a number")
        params = real_numbers(tuple(definition.params(**values).values()))
        self._settings = kernels.Settings(kernels.key_of(definition), params, axis)
        self._source = user_graph.source if user_graph else None
        self._tensors = definition.signature.tensors[1:]
        order = user_graph.order if user_graph else self._tensors
        self._arguments = tuple(name for name in order if name in self._tensors and name not in self._held())

    def forward(self, input: Tensor, *others: Tensor) -> Tensor:
        if len(others) != len(self._arguments):
            raise InputTypeError(f"this layer takes the tensors {', '.join(('x', *self._arguments))}")
        given = dict(zip(self._arguments, others, strict=True))
        tensors = [given[name] if name in given else getattr(self, name) for name in self._tensors]
        return calls.apply(self._settings, input, *tensors)

    def extra_repr(self) -> str:
        return kernels.KNOWN[self._settings.key].name

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another process has not met a user's activation yet."""
        super().__setstate__(state)
        if self._source is not None:
            from ..definitions import user_defined

            kernels.key_of(user_defined.from_bytes(self._source))

    def _hold(self, name: str, value: Any) -> None:
        if hasattr(self, name):
            raise InputError(f"the input {name!r} has the name of an attribute of every layer; rename it in the graph")
        if isinstance(value, nn.Parameter):
            self.register_parameter(name, value)
        elif isinstance(value, Tensor):
            float_type = value.dtype if value.is_floating_point() else torch.get_default_dtype()
            self.register_parameter(name, nn.Parameter(value.detach().to(float_type, copy=True)))
        else:
            self.register_buffer(name, torch.tensor(np.asarray(value, float), dtype=torch.get_default_dtype()))

    def _held(self) -> set[str]:
        return {name for name, _ in (*self.named_parameters(remove_duplicate=False), *self.named_buffers())}

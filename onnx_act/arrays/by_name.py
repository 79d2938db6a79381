"""Any activation on arrays, chosen at run time: by its name, or as what `define` returned."""

from typing import Any

from onnx_act_kernels.errors import InputError, InputTypeError

from ..definitions.activation import Activation
from ..definitions.catalogue import Named, find
from .dispatch import operation
from .strides import real_numbers

Array = Any


def forward(
    name: Named, x: Array, operand: Array = None, axis: int | None = None, out: Array = None, **named: Any
) -> Any:
    """`operand` is the second tensor, such as PReLU's slope. Tensors and parameters may all be given by name."""
    activation = find(name)
    tensors, params = bind(activation, x, operand, named)
    return operation(activation, "forward").run(tensors, params, out, axis)


def backward(
    name: Named, dy: Array, x: Array, operand: Array = None, axis: int | None = None, out: Array = None, **named: Any
) -> Any:
    """The gradient of each tensor input. A lone one is not in a tuple."""
    activation = find(name)
    tensors, params = bind(activation, x, operand, named)
    return operation(activation, "backward").run((dy, *tensors), params, out, axis)


def quantized(
    name: Named,
    x: Array,
    x_scale: float,
    x_zero_point: int,
    y_scale: float,
    y_zero_point: int,
    operand: Array = None,
    axis: int | None = None,
    out: Array = None,
    **named: Any,
) -> Array:
    """DequantizeLinear, the activation and QuantizeLinear in one step, on int8 or uint8 codes.

    A further input of codes, such as `value`, comes with its own `value_scale` and `value_zero_point`.
    """
    activation = find(name)
    named |= {"x_scale": x_scale, "x_zero_point": x_zero_point, "y_scale": y_scale, "y_zero_point": y_zero_point}
    names = activation.signature.quantization()
    if missing := [key for key in names if key not in named]:
        raise InputTypeError(f"{activation.name} on codes needs {' and '.join(missing)}")
    quantization = real_numbers(tuple(named.pop(key) for key in names))
    dtype = getattr(x, "dtype", None)
    is_signed = getattr(dtype, "is_signed", False) or dtype == "int8"  # as PyTorch says it, and as NumPy does
    lowest = -128 if is_signed else 0
    for key, value in zip(names, quantization, strict=True):
        if key.endswith("zero_point") and not (value.is_integer() and lowest <= value <= lowest + 255):
            raise InputError(f"the zero points must be codes of x's type, but {key} is {value:g}")
    tensors, params = bind(activation, x, operand, named)
    return operation(activation, "forward", quantized=True).run(tensors, (*quantization, *params), out, axis)


def bind(activation: Activation, x: Array, operand: Array, named: dict[str, Any]) -> tuple[tuple, tuple]:
    """The tensors and the parameters, each in the order of the activation's signature."""
    others = activation.signature.tensors[1:]
    named = {name: value for name, value in named.items() if value is not None or name in activation.defaults}
    if operand is not None:
        if not others:
            raise InputError(f"{activation.name} has no slope or other second tensor")
        if others[0] in named:
            raise InputTypeError(f"{activation.name} was given {others[0]} twice")
        named[others[0]] = operand
    required = activation.user_graph.required if activation.user_graph else others
    if missing := [name for name in activation.signature.inputs[1:] if name in required and name not in named]:
        raise InputTypeError(f"{activation.name} needs {' and '.join(missing)}")
    tensors = [named.pop(name, activation.broadcasts.get(name)) for name in others]
    return (x, *tensors), tuple(activation.params(**named).values())

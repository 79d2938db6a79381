"""The C functions of a bundle."""

from typing import NamedTuple

from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.kernel import c_name

from ..definitions.activation import Entry

CONVENTIONS = """\
 * float16 and bfloat16 elements are passed as their bits. Their broadcast inputs and parameters are float.
 * Pointers need only their element's alignment. An output may be an input itself, but must not partly overlap one.
 * With a broadcast input, such as a slope, x is [outer][channels][inner]: inner is H*W for NCHW and 1 for NHWC.
 * A broadcast input and its gradient are [channels]."""


class Argument(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type}{'' if self.type.endswith('*') else ' '}{self.name}"


def sizes(entry: Entry) -> tuple[str, ...]:
    return ("outer", "channels", "inner") if entry.signature.broadcasts else ("n",)


def arguments(entry: Entry, size_type: str = "size_t") -> list[Argument]:
    """The inputs, the outputs, the sizes, and then the parameters."""
    zero_points = [name for name in entry.params if name not in entry.signature.scalars and name.endswith("point")]

    def element(name: str) -> str:
        return DTYPES[entry.type_of(name)].c_type

    return [
        *(Argument(f"const {element(name)} *", c_name(name)) for name in entry.inputs),
        *(Argument(f"{element(name)} *", c_name(name)) for name in entry.outputs),
        *(Argument(size_type, name) for name in sizes(entry)),
        *(
            Argument("int32_t" if name in zero_points else DTYPES[entry.computing].c_type, c_name(name))
            for name in entry.params
        ),
    ]


def prototype(entry: Entry) -> str:
    return f"void onnx_act_{entry.name}({', '.join(map(str, arguments(entry)))})"


def comment(entry: Entry) -> str:
    """With the bound at the default parameters."""
    activation, bound = entry.activation, entry.bound()
    if entry.quantized:
        return f"/* DequantizeLinear, {activation.name} in float32, QuantizeLinear: the exact codes. */"
    if bound is None:
        accuracy = "within the rounding errors of its graph's steps"
    elif bound.conditioned:
        accuracy = f"within {bound.of(entry.dtype):g} ULP of the result for an input within 4 ULP of x"
    else:
        accuracy = f"within {bound.of(entry.dtype):g} ULP" if bound.of(entry.dtype) else "exact"
    usual = ", ".join(f"{name} = {value:.9g}" for name, value in activation.defaults.items())
    return f"/* {activation.name} {entry.direction}: {accuracy}{f', at {usual}' if usual and bound else ''}. */"

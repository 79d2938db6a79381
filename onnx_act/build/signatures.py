"""The C functions of a bundle."""

from typing import NamedTuple

from onnx_act_kernels.dtypes import DTYPES

from ..definitions.catalogue import Entry

CONVENTIONS = """\
 * float16 and bfloat16 elements are passed as their bits. Their slopes and parameters are float.
 * Pointers need only their element's alignment. The output may be an input itself, but must not partly overlap one.
 * With a slope, x is [outer][channels][inner]: inner is H*W for NCHW and 1 for NHWC.
 * slope and dslope are [channels]."""


class Argument(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type}{'' if self.type.endswith('*') else ' '}{self.name}"


def sizes(entry: Entry) -> tuple[str, ...]:
    return ("outer", "channels", "inner") if entry.activation.has_slope else ("n",)


def arguments(entry: Entry) -> list[Argument]:
    real = DTYPES[entry.computing].c_type

    def element(name: str) -> str:
        return real if "slope" in name else DTYPES[entry.dtype].c_type

    return [
        *(Argument(f"const {element(name)} *", name) for name in entry.inputs),
        *(Argument(f"{element(name)} *", name) for name in entry.outputs),
        *(Argument("size_t", name) for name in sizes(entry)),
        *(Argument("int32_t" if name.endswith("zero_point") else real, name) for name in entry.params),
    ]


def prototype(entry: Entry) -> str:
    return f"void onnx_act_{entry.name}({', '.join(map(str, arguments(entry)))})"


def comment(entry: Entry, bound: float) -> str:
    """`bound` is the one at the default parameters."""
    what = f"{entry.activation.op_type} {entry.direction}"
    if entry.quantized:
        return f"/* DequantizeLinear, {entry.activation.op_type} in float32, QuantizeLinear: the exact codes. */"
    usual = ", ".join(f"{name} = {value:.9g}" for name, value in entry.activation.defaults.items())
    return f"/* {what}: {f'within {bound:g} ULP' if bound else 'exact'}{f' at {usual}' if usual else ''}. */"

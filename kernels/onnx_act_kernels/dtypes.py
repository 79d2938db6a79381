"""The element types that kernels exist for."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    suffix: str
    size: int
    c_type: str
    computing: str
    """The type of the arithmetic, the scalars and the broadcast inputs."""
    fraction_bits: int = 0

    @property
    def quantized(self) -> bool:
        return self.size == 1

    @property
    def infinity_bits(self) -> int:
        return (1 << (8 * self.size - 1)) - (1 << self.fraction_bits)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float32", "f32", 4, "float", "float32", 23),
        DType("float64", "f64", 8, "double", "float64", 52),
        DType("float16", "f16", 2, "uint16_t", "float32", 10),
        DType("bfloat16", "bf16", 2, "uint16_t", "float32", 7),
        DType("int8", "i8", 1, "int8_t", "float32"),
        DType("uint8", "u8", 1, "uint8_t", "float32"),
    )
}
FLOAT_TYPES = tuple(name for name, dtype in DTYPES.items() if not dtype.quantized)
QUANTIZED_TYPES = tuple(name for name, dtype in DTYPES.items() if dtype.quantized)

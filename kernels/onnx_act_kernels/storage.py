"""Between stored elements and the values that formulas compute on."""

from tvm import tirx
from tvm.tirx.script import builder as T

from .dtypes import DType
from .tir import Expr, bits, cast, interleaved_halves, join, lane_count, like, pick, pieces, view


def stored_type(dtype: DType) -> str:
    # Several back ends miscompile half types, so those travel as integers.
    return f"uint{8 * dtype.size}" if dtype.size <= 2 else dtype.name


def decode(stored: Expr, dtype: DType, converts_half: bool) -> Expr:
    if dtype.name == "bfloat16":
        wide = cast("uint32", stored)
        return view("float32", wide << like(wide, 16))
    if dtype.name == "float16":
        return cast("float32", view("float16", stored)) if converts_half else _widen_half(cast("uint32", stored))
    return stored


def encode(value: Expr, dtype: DType, converts_half: bool) -> Expr:
    """Round to nearest, ties to even. bfloat16 has `encode_pairs`."""
    if dtype.name == "float16":
        return view("uint16", cast("float16", value)) if converts_half else cast("uint16", _narrow_to_half(value))
    return value


def decode_pairs(stored: Expr) -> Expr:
    """bfloat16 as its even lanes and then its odd ones, an order that takes no shuffles."""
    words = T.Bind(view("uint32", stored))
    return view("float32", join([words << like(words, 16), words & like(words, 0xFFFF0000)]))


def encode_pairs(value: Expr, ties_to_even: bool) -> Expr:
    """A NaN here came from a bfloat16 or is the default one, so its low bits are zero and cannot carry."""
    words = bits(value)
    even, odd = pieces(T.Bind(words if ties_to_even else words + like(words, 0x8000)), lane_count(value) // 2)
    low, high = interleaved_halves(even, odd)
    if not ties_to_even:
        return high
    return tirx.Select((low | high & like(high, 1)) > like(high, 0x8000), high + like(high, 1), high)


def in_pair_order(value: Expr) -> Expr:
    return pick(value, [*range(0, lane_count(value), 2), *range(1, lane_count(value), 2)])


def dequantize(codes: Expr, scale: Expr, zero_point: Expr, dtype: DType) -> Expr:
    return T.Bind(tirx.Mul(tirx.Sub(cast("float32", cast("int32", view(dtype.name, codes))), zero_point), scale))


def quantize(value: Expr, scale: Expr, zero_point: Expr, dtype: DType) -> Expr:
    """A true division, as in QuantizeLinear: multiplying by the reciprocal moves ties."""
    lowest = -128 if dtype.name == "int8" else 0
    low, high = (T.Bind(tirx.Sub(like(value, end), zero_point)) for end in (lowest, lowest + 255))
    steps = T.Bind(tirx.Div(value, scale))
    steps = T.Bind(tirx.Select(tirx.GT(steps, low), steps, low))
    steps = T.Bind(tirx.Select(tirx.LT(steps, high), steps, high))
    rounded = T.Bind(tirx.Add(steps, like(value, 1.5 * 2**23)))  # the low bits now hold the integer
    return cast("uint8", bits(tirx.Add(rounded, zero_point)))


def _drop_bits(word: Expr, count: int) -> Expr:
    word = T.Bind(word)
    odd = word >> like(word, count) & like(word, 1)
    return word + like(word, (1 << count - 1) - 1) + odd >> like(word, count)


def _widen_half(half: Expr) -> Expr:
    half = T.Bind(half)
    magnitude = T.Bind((half & like(half, 0x7FFF)) << like(half, 13))
    rebias = tirx.Select(magnitude >= like(half, 0x7C00 << 13), like(half, 224 << 23), like(half, 112 << 23))
    with_leading_one = view("float32", magnitude + like(half, 113 << 23))
    subnormal = bits(tirx.Sub(with_leading_one, like(with_leading_one, 2.0**-14)))
    widened = tirx.Select(magnitude < like(half, 0x400 << 13), subnormal, magnitude + rebias)
    return view("float32", widened | half >> like(half, 15) << like(half, 31))


def _narrow_to_half(value: Expr) -> Expr:
    word = T.Bind(bits(value))
    magnitude = T.Bind(word & like(word, 0x7FFFFFFF))
    normal = tirx.Min(
        _drop_bits(tirx.Max(magnitude, like(word, 112 << 23)) - like(word, 112 << 23), 13), like(word, 0x7C00)
    )
    # Beside 0.5, float32's spacing is that of float16's subnormals, so the addition does the rounding.
    subnormal = bits(tirx.Add(view("float32", magnitude), like(value, 0.5))) - like(word, 126 << 23)
    number = tirx.Select(magnitude < like(word, 113 << 23), subnormal, normal)
    narrowed = tirx.Select(magnitude > like(word, 0x7F800000), like(word, 0x7E00), number)
    return narrowed | word >> like(word, 31) << like(word, 15)

"""Reads a model's file without its large weights, which become external data that points into that file.

Protobuf can only parse a message whole, at twice the file's size in memory. So this walks the encoded fields itself.
"""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from . import external_data

LARGE_BYTES = 1 << 14
"""Shape inference reads the values of small tensors, so those stay."""
WAYS_TO_WEIGHTS: dict[type, dict[int, type]] = {
    ModelProto: {ModelProto.GRAPH_FIELD_NUMBER: GraphProto},
    GraphProto: {GraphProto.INITIALIZER_FIELD_NUMBER: TensorProto, GraphProto.NODE_FIELD_NUMBER: NodeProto},
    NodeProto: {NodeProto.ATTRIBUTE_FIELD_NUMBER: AttributeProto},
    AttributeProto: {AttributeProto.T_FIELD_NUMBER: TensorProto},
    TensorProto: {},
}
VARINT, LENGTH_DELIMITED = 0, 2
FIXED_SIZES = {1: 8, 5: 4}
"""By protobuf's wire type."""
LONGEST_VARINT = 10


class _Field(NamedTuple):
    number: int
    start: int
    data_start: int
    end: int


def without_weights(content: memoryview, file_name: str) -> bytes:
    """An encoded model. Damaged content comes back whole, for protobuf to refuse."""
    try:
        return _skim(content, 0, len(content), ModelProto, file_name)
    except IndexError, KeyError:
        return bytes(content)


def _skim(content: memoryview, start: int, end: int, kind: type, file_name: str) -> bytes:
    pieces: list[bytes | memoryview] = []
    copied_up_to, reference = start, b""
    for field in _large_fields(content, start, end):
        if kind is TensorProto and field.number == TensorProto.RAW_DATA_FIELD_NUMBER:
            tensor = TensorProto(data_location=TensorProto.EXTERNAL)
            external_data.point_at(tensor, file_name, field.data_start, field.end - field.data_start)
            replacement, reference = b"", tensor.SerializeToString()
        elif inner_kind := WAYS_TO_WEIGHTS[kind].get(field.number):
            inner = _skim(content, field.data_start, field.end, inner_kind, file_name)
            replacement = _encode_varint(field.number << 3 | LENGTH_DELIMITED) + _encode_varint(len(inner)) + inner
        else:
            continue
        pieces += [content[copied_up_to : field.start], replacement]
        copied_up_to = field.end
    return b"".join([*pieces, content[copied_up_to:end], reference])  # last, as a later field overrides an earlier


def _large_fields(content: memoryview, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        start = position
        tag, position = _decode_varint(content, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == VARINT:
            _, position = _decode_varint(content, position)
        elif wire_type == LENGTH_DELIMITED:
            size, data_start = _decode_varint(content, position)
            position = data_start + size
            if size >= LARGE_BYTES and position <= end:
                yield _Field(number, start, data_start, position)
        else:
            position += FIXED_SIZES[wire_type]
    if position > end:
        raise IndexError("a field runs past the end of its message")


def _decode_varint(content: memoryview, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    value = 0
    for count in range(LONGEST_VARINT):
        byte = content[position + count]
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise IndexError("a number has no end")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])

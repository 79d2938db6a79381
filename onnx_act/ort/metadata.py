"""The shapes that a session reports. They are stock's, although ONNX Runtime infers others from a rewritten graph."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import onnx
import onnxruntime as ort
from onnx import helper

from ..models.scope import type_of
from . import runtime

Shape = list[int | str | None]


class Shapes(NamedTuple):
    inputs: list[Shape]
    overridable_initializers: list[Shape]
    outputs: list[Shape]

    @classmethod
    def of(cls, session: ort.InferenceSession) -> Shapes:
        groups = session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
        return cls(*([value.shape for value in group] for group in groups))

    def are_as_declared(self, proto: onnx.ModelProto) -> bool:
        return self.outputs == [list(type_of(output).shape or ()) for output in proto.graph.output]


def with_shapes(values: Sequence[ort.NodeArg], shapes: list[Shape]) -> list[ort.NodeArg]:
    """A NodeArg can be neither changed nor constructed, so new ones are taken from the inputs of an empty model."""
    wanted = {}
    for value, shape in zip(values, shapes, strict=True):
        if value.shape != shape and (element := re.fullmatch(r"tensor\((\w+)\)", value.type)):
            code = onnx.TensorProto.DataType.Value(element[1].upper())
            wanted[value.name] = helper.make_tensor_value_info(value.name, code, shape)
    if not wanted:
        return list(values)
    probe = runtime.probe_model(helper.make_graph([], "probe", [*wanted.values()], [*wanted.values()]))
    made = runtime.session(probe.SerializeToString(), runtime.options(threads=1)).get_inputs()
    by_name = {value.name: value for value in made}
    return [by_name.get(value.name, value) for value in values]

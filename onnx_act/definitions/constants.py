"""The constants in an activation's graph, and the shape operators that exporters put around them."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_act_kernels.errors import InputError

REARRANGING = ("Reshape", "Unsqueeze", "Squeeze", "Transpose", "Slice")
FOR_SIZES = (*REARRANGING, "Concat", "Gather")
MOST_SIZES = 64


class Sizes:
    """Stands for a shape that is known only at run time. All that it can be used for is to spread a value over x."""


def array_of(tensor: onnx.TensorProto) -> np.ndarray:
    if onnx.external_data_helper.uses_external_data(tensor):
        raise InputError(f"the tensor {tensor.name!r} is in an external file; give the model's path")
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"cannot read the tensor {tensor.name!r}: {error}") from error


def as_one_number(value: np.ndarray) -> np.ndarray:
    """If all of its values are the same, as those of `zeros_like(x)` are. Otherwise the array as it is."""
    is_uniform = value.size > 1 and value.dtype.kind not in "iuO" and (value == value.flat[0]).all()
    return np.asarray(value.flat[0]) if is_uniform else value


def can_fold(op_type: str, arguments: Sequence[object]) -> bool:
    """Only where the result cannot be much larger than the arguments."""
    arrays = [value for value in arguments if isinstance(value, np.ndarray)]
    if not arrays or len(arrays) < len(arguments):
        return False
    return op_type in REARRANGING or (op_type in FOR_SIZES and sum(array.size for array in arrays) <= MOST_SIZES)


def folded(node: onnx.NodeProto, arguments: Sequence[object], opset: int) -> np.ndarray:
    from onnx.reference import ReferenceEvaluator

    (result,) = ReferenceEvaluator(node, opsets={"": opset}).run(None, dict(zip(node.input, arguments, strict=True)))
    return np.asarray(result)

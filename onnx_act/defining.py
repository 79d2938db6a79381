"""`define`: a user's own activation, with everything that a built-in one has."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from onnx_act_kernels.errors import InputError, InputTypeError

from .arrays import by_name, dispatch
from .definitions import user_defined
from .definitions.activation import Activation
from .reference import interpreter

if TYPE_CHECKING:
    import onnx

    from .validation.report import Report

Array = Any


def define(source: Any, *, name: str | None = None, per_element: Sequence[str] = ()) -> DefinedActivation:
    """Make an activation of an element-wise onnxscript function, FunctionProto, ModelProto or model file.

    The first input is x. The others broadcast against x as PReLU's slope does, except those named in `per_element`,
    which have x's shape and type. A function's float attributes become scalar parameters.
    """
    return DefinedActivation(user_defined.read(source, name, per_element))


class DefinedActivation:
    """Its methods take the inputs and parameters in the graph's own order, or by name."""

    def __init__(self, definition: Activation) -> None:
        assert definition.user_graph
        self.definition, self._graph = definition, definition.user_graph
        self._forward = dispatch.operation(definition, "forward").run
        self._backward = dispatch.operation(definition, "backward").run
        self._takes_only_tensors = self._graph.order == definition.signature.tensors

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the tensors, each of which has a gradient."""
        return tuple(name for name in self._graph.order if name not in self.definition.defaults)

    def __call__(self, *arguments: Any, axis: int | None = None, out: Array = None, **named: Any) -> Array:
        return self._forward(*self._bind(arguments, named), out, axis)

    def backward(self, dy: Array, *arguments: Any, axis: int | None = None, out: Array = None, **named: Any) -> Any:
        """One gradient for each tensor input, of its shape. A lone one is not in a tuple."""
        tensors, params = self._bind(arguments, named)
        return self._in_own_order(self._backward((dy, *tensors), params, out, axis))

    def reference(self, *arguments: Any, axis: int | None = None, exact: bool = False, **named: Any) -> Array:
        """In NumPy in a wider type, sharing nothing with the kernels. With `exact`, the result stays in that type."""
        return self._interpret(self._by_name(arguments, named), axis, exact)[0]

    def reference_backward(
        self, dy: Array, *arguments: Any, axis: int | None = None, exact: bool = False, **named: Any
    ) -> Any:
        gradients = self._interpret(self._by_name(arguments, named) | {"dy": dy}, axis, exact)
        return self._in_own_order(gradients if len(gradients) > 1 else gradients[0])

    def export(self, **settings: Any) -> onnx.ModelProto:
        """As `onnx_act.export`. A broadcast input that is given no value becomes an input of the model."""
        from .models.exporting import export

        return export(self, **settings)

    def validate(self, **settings: Any) -> Report:
        """Check its kernels and exported models against the reference. The settings are `onnx_act.validate`'s."""
        from .validation.api import validate

        return validate(activations=[self], **settings)

    def save(self, path: str | os.PathLike) -> None:
        """Write the definition as a file that `define`, and the command line, take."""
        from onnx_act_kernels import files

        files.write(path, self._graph.source)

    def __repr__(self) -> str:
        return f"<activation {self.name}({', '.join(self._graph.order)})>"

    def __reduce__(self) -> tuple:
        return _restored, (self._graph.source,)

    def _bind(self, arguments: tuple, named: dict[str, Any]) -> tuple[tuple, tuple]:
        order = self._graph.order
        if self._takes_only_tensors and len(arguments) == len(order) and not named:
            return arguments, ()
        if len(arguments) > len(order):
            raise InputTypeError(f"{self.name} takes {', '.join(order)}, but was given {len(arguments)} arguments")
        if repeated := named.keys() & order[: len(arguments)]:
            raise InputTypeError(f"{self.name} was given {repeated.pop()} twice")
        given = dict(zip(order, arguments, strict=False)) | named
        if "x" not in given:
            raise InputTypeError(f"{self.name} needs x")
        return by_name.bind(self.definition, given.pop("x"), operand=None, named=given)

    def _by_name(self, arguments: tuple, named: dict[str, Any]) -> dict[str, Any]:
        tensors, params = self._bind(arguments, named)
        return dict(zip(self.definition.signature.inputs, (*tensors, *params), strict=True))

    def _interpret(self, given: dict[str, Any], axis: int | None, exact: bool) -> list[Array]:
        try:
            return interpreter.run(self._graph.formula, given, axis, exact)
        except (ValueError, TypeError) as error:  # NumPy's, for shapes that do not fit or values that are no numbers
            raise InputError(f"the reference of {self.name} cannot take these arguments: {error}") from error

    def _in_own_order(self, gradients: Any) -> Any:
        tensors = self.definition.signature.tensors
        return gradients if len(tensors) == 1 else tuple(gradients[tensors.index(name)] for name in self.inputs)


def _restored(source: bytes) -> DefinedActivation:
    return DefinedActivation(user_defined.from_bytes(source))

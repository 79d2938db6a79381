"""The one definition of each activation, as ONNX functions. Exported models and all kernels derive from these.

A function's first inputs are the tensors `dy`, `x` and `slope`; the rest are scalar parameters.
"""

# mypy: ignore-errors
from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.values import Opset

from .catalogue import DOMAIN, DOMAIN_VERSION

define = script(Opset(DOMAIN, DOMAIN_VERSION), default_opset=op)


@define
def Relu(x):
    return op.Where(x < 0.0, 0.0, x)


@define
def ReluBackward(dy, x):
    return op.Where(x > 0.0, dy, 0.0)


@define
def LeakyRelu(x, alpha):
    return op.Where(x < 0.0, alpha * x, x)


@define
def LeakyReluBackward(dy, x, alpha):
    return op.Where(x > 0.0, dy, alpha * dy)


@define
def PRelu(x, slope):
    return LeakyRelu(x, slope)


@define
def SumToShape(terms, slope):
    """A primitive for the kernels, which sum in the same pass. The terms must be a product."""
    padding = op.Expand(op.Constant(value_ints=[1]), op.Shape(op.Shape(terms)) - op.Shape(op.Shape(slope)))
    broadcast = op.Concat(padding, op.Shape(slope), axis=0) == 1
    axes = op.Reshape(op.NonZero(broadcast), op.Constant(value_ints=[-1]))
    total = op.ReduceSum(op.Cast(terms, to=11), axes, noop_with_empty_axes=1)
    return op.CastLike(op.Reshape(total, op.Shape(slope)), slope)


@define
def PReluBackward(dy, x, slope):
    terms = op.Where(x > 0.0, 0.0, dy) * op.Where(x > 0.0, 0.0, x)
    return LeakyReluBackward(dy, x, slope), SumToShape(terms, slope)


@define
def Expm1(x):
    """A primitive for the kernels. ONNX has one only from opset 29, and exp(x) − 1 loses every digit near zero."""
    t = op.Tanh(x * 0.5)
    return op.Where(x > -5.5e-17, x, (t + t) / (1.0 - t))


@define
def ScaledExp(dy, x, scale):
    """scale·exp(x)·dy for x ≤ 0. A large scale goes on exp(x), a small one on dy: neither can then leave the range."""
    large = op.Abs(scale) > 1.0
    return (op.Where(large, scale, 1.0) * op.Exp(x)) * (op.Where(large, 1.0, scale) * dy)


@define
def Elu(x, alpha):
    return op.Where(x < 0.0, alpha * Expm1(x), x)


@define
def EluBackward(dy, x, alpha):
    return op.Where(x > 0.0, dy, ScaledExp(dy, x, alpha))


@define
def Selu(x, alpha, gamma):
    return op.Where(x < 0.0, (gamma * alpha) * Expm1(x), gamma * x)


@define
def SeluBackward(dy, x, alpha, gamma):
    return op.Where(x > 0.0, gamma * dy, ScaledExp(dy, x, gamma * alpha))

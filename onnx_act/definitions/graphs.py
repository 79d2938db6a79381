"""The one definition of each activation, as ONNX functions. Exported models and all kernels derive from these.

A function's inputs are in the order of its row's signature. An activation with no `Backward` function gets a derived
gradient. `own` holds the primitives that ONNX lacks; `onnx_act_kernels.primitives` describes them.
"""

# mypy: ignore-errors
import numpy as np
from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.values import Opset

from .activation import DOMAIN, DOMAIN_VERSION

own = Opset(DOMAIN, DOMAIN_VERSION)
define = script(own, default_opset=op)

# onnxscript rounds a literal to float32, but keeps an array's digits.
THIRD, SIXTH, INFINITY = np.array(1 / 3), np.array(1 / 6), np.array(np.inf)
PI, INVERSE_PI = np.array(np.pi), np.array(1 / np.pi)
MINUS_NORMAL_DENSITY_AT_ZERO = np.array(-1 / np.sqrt(2 * np.pi))
GELU_LINEAR = np.array(np.sqrt(8 / np.pi))
GELU_CUBIC = np.array(np.sqrt(8 / np.pi) * 0.044715)
TWICE_GELU_CUBIC = np.array(2 * GELU_CUBIC)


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
def PReluBackward(dy, x, slope):
    """The second output is a term of the sum. The kernels do its last product in a wider type."""
    return LeakyReluBackward(dy, x, slope), op.Where(x > 0.0, 0.0, dy) * op.Where(x > 0.0, 0.0, x)


@define
def ScaledExp(dy, x, scale):
    """scale·exp(x)·dy for x ≤ 0. A large scale goes on exp(x), a small one on dy: neither can then leave the range."""
    large = op.Abs(scale) > 1.0
    return (op.Where(large, scale, 1.0) * op.Exp(x)) * (op.Where(large, 1.0, scale) * dy)


@define
def Elu(x, alpha):
    return op.Where(x < 0.0, alpha * own.Expm1(x), x)


@define
def EluBackward(dy, x, alpha):
    return op.Where(x > 0.0, dy, ScaledExp(dy, x, alpha))


@define
def Selu(x, alpha, gamma):
    return op.Where(x < 0.0, (gamma * alpha) * own.Expm1(x), gamma * x)


@define
def SeluBackward(dy, x, alpha, gamma):
    return op.Where(x > 0.0, gamma * dy, ScaledExp(dy, x, gamma * alpha))


@define
def Clip(x, low, high):
    raised = op.Where(x < low, low, x)
    return op.Where(raised > high, high, raised)


@define
def ClipBackward(dy, x, low, high):
    return op.Where(op.And(x > low, x < high), dy, 0.0)


@define
def ThresholdedRelu(x, alpha):
    return op.Where(x > alpha, x, 0.0)


@define
def Shrink(x, lambd, bias):
    return op.Where(x < -lambd, x + bias, op.Where(x > lambd, x - bias, 0.0))


@define
def HardSigmoid(x, alpha, beta):
    return Clip(alpha * x + beta, 0.0, 1.0)


@define
def HardSigmoidBackward(dy, x, alpha, beta):
    line = alpha * x + beta
    return op.Where(op.And(line > 0.0, line < 1.0), alpha * dy, 0.0)


@define
def HardSwish(x):
    return op.Where(x <= -3.0, 0.0, op.Min(x + 3.0, 6.0) * SIXTH * x)


@define
def HardSwishBackward(dy, x):
    return op.Where(x <= -3.0, 0.0, op.Where(x >= 3.0, dy, dy * own.MulAdd(x, THIRD, 0.5)))


@define
def Softsign(x):
    finite = Clip(x, -1e30, 1e30)
    return finite / (1.0 + op.Abs(finite))


@define
def SoftsignBackward(dy, x):
    inverse = 1.0 / (1.0 + op.Abs(x))
    return dy * inverse * inverse


@define
def Celu(x, alpha):
    """So close to zero the result is x itself, and x/α could be subnormal."""
    return op.Where(x < op.Abs(alpha) * -1e-20, alpha * own.Expm1(x * (1.0 / alpha)), x)


@define
def CeluBackward(dy, x, alpha):
    return op.Where(x >= 0.0, dy, dy * op.Exp(x * (1.0 / alpha)))


@define
def Sigmoid(x):
    return op.Sigmoid(x)


@define
def Tanh(x):
    return op.Tanh(x)


@define
def Softplus(x):
    return op.Max(x, 0.0) + own.Log1p(op.Exp(-op.Abs(x)))


@define
def SoftplusBackward(dy, x):
    return dy * op.Sigmoid(x)


@define
def Gate(x, opening):
    """x·opening, where a closed gate stops an infinity too."""
    return op.Where(opening == 0.0, 0.0, x * opening)


@define
def SigmoidGateSlope(z, x_times_dz):
    """The derivative of x·σ(z), where z depends on x."""
    small = op.Exp(-op.Abs(z))
    divisor = 1.0 + small
    return own.MulAdd(x_times_dz, small, op.Where(z < 0.0, small, 1.0) * divisor) / (divisor * divisor)


@define
def Silu(x, alpha):
    return Gate(x, op.Sigmoid(alpha * x))


@define
def SiluSlope(x, alpha):
    z = Clip(alpha * x, -1000.0, 1000.0)
    return SigmoidGateSlope(z, z)


@define
def SiluBackward(dy, x, alpha):
    return dy * SiluSlope(x, alpha)


@define
def Mish(x):
    """With e = exp(x) and n = e·(e + 2), tanh(softplus(x)) is n/(n + 2). From x = 21 on, that rounds to 1."""
    e = op.Exp(op.Min(x, 21.0))
    n = own.MulAdd(e, e, e + e)
    return Gate(x, n / (n + 2.0))


@define
def MishBackward(dy, x):
    """Both polynomials in e are multiplied out, so that for a small e each is rounded about once."""
    near = Clip(x, -1000.0, 21.0)
    e = op.Exp(near)
    numerator = own.MulAdd(own.MulAdd(e + 4.0, e, own.MulAdd(near, 4.0, 6.0)), e, own.MulAdd(near, 4.0, 4.0))
    squared_divisor = own.MulAdd(own.MulAdd(own.MulAdd(e + 4.0, e, 8.0), e, 8.0), e, 4.0)
    return dy * (e * numerator / squared_divisor)


@define
def Gelu(x):
    """x·Φ(x) is max(x, 0) − |x|·Φ(−|x|), in which no digits cancel."""
    size = op.Min(op.Abs(x), 40.0)
    return op.Max(x, 0.0) - (size * own.NormalTailRatio(size)) * own.Gaussian(size)


@define
def GeluSlope(x):
    size = op.Min(op.Abs(x), 40.0)
    at_negative = own.Gaussian(size) * own.MulAdd(size, MINUS_NORMAL_DENSITY_AT_ZERO, own.NormalTailRatio(size))
    return op.Where(x < 0.0, at_negative, 1.0 - at_negative)


@define
def GeluBackward(dy, x):
    return dy * GeluSlope(x)


@define
def GeluTanh(x):
    """(1 + tanh(u))/2 is σ(2u), which keeps its digits for negative u."""
    return Gate(x, op.Sigmoid(x * own.MulAdd(x * x, GELU_CUBIC, GELU_LINEAR)))


@define
def GeluTanhBackward(dy, x):
    """x·z′ is computed from z, so that z's rounding acts only as a slightly different x would."""
    near = Clip(x, -1000.0, 1000.0)
    z = near * own.MulAdd(near * near, GELU_CUBIC, GELU_LINEAR)
    return dy * SigmoidGateSlope(z, own.MulAdd(near * near * near, TWICE_GELU_CUBIC, z))


@define
def WithinPeriod(x, alpha):
    """x less whole periods of sin²(α·x). Within the first period it is x itself, with no rounding."""
    period = PI / alpha
    return own.MulAdd(op.Round(x * (alpha * INVERSE_PI)), op.Where(op.Abs(period) == INFINITY, 0.0, -period), x)


@define
def Snake(x, alpha):
    """Where the floats lie too far apart to tell a phase, the result is x. A NaN in α still shows."""
    rest = WithinPeriod(x, alpha)
    phase = alpha * rest
    y = own.MulAdd(rest, own.SineSquaredExcess(phase), own.ExactMulAdd(rest, phase, x))
    return op.Where(op.Abs(phase) <= 2.0, y, x + (alpha - alpha))


@define
def SnakeBackward(dy, x, alpha):
    """Where 1 + sin(2αx) is small, the square of sin(αx) + cos(αx) keeps more of its digits."""
    rest = WithinPeriod(x, alpha)
    meaningful = op.Where(op.Abs(alpha * rest) > 2.0, 0.0, rest)
    phase = alpha * meaningful
    sine = own.SmallSin(phase)
    cosine = own.SmallCos(phase)
    slope = own.MulAdd(sine + sine, cosine, 1.0)
    sine_over_alpha = op.Where(op.Abs(phase) < 1e-20, meaningful, sine * (PI / alpha * INVERSE_PI))
    dx = dy * op.Where(slope < 0.5, (sine + cosine) * (sine + cosine), slope)
    return dx, dy * (sine_over_alpha * own.MulAdd(x + x, cosine, -sine_over_alpha))


@define
def Gated(x, activated, value):
    """activated·value. For a tiny x, `activated` is x/2, and would have been rounded as a subnormal."""
    return op.Where(op.Abs(x) < 1e-30, (0.5 * value) * x, activated * value)


@define
def ProductOfThree(slope, value, dy):
    """The slope is at most about 1, so it goes in last, unless the other two overflow without it."""
    pair = value * dy
    return op.Where(op.Abs(pair) == INFINITY, (slope * value) * dy, slope * pair)


@define
def SwiGlu(x, value, alpha):
    return Gated(x, Silu(x, alpha), value)


@define
def SwiGluBackward(dy, x, value, alpha):
    return ProductOfThree(SiluSlope(x, alpha), value, dy), SwiGlu(x, dy, alpha)


@define
def GeGlu(x, value):
    return Gated(x, Gelu(x), value)


@define
def GeGluBackward(dy, x, value):
    return ProductOfThree(GeluSlope(x), value, dy), GeGlu(x, dy)

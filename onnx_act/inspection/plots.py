"""The activations' curves, and their errors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from onnx_act_kernels import files

from .. import reference
from ..arrays import functions
from ..definitions.catalogue import ACTIVATIONS, find
from ..validation.accuracy import ulp_error

Range = tuple[float, float] | None
Settings = dict[str, dict[str, float]]
PLOTTED_SLOPE = 0.25
"""Not the initial 0.1, which would hide PReLU behind LeakyReLU."""
SYMBOLS = {"alpha": "α", "gamma": "γ"}
DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))


def classic(params: Settings, x_range: Range, y_range: Range, **others: Any) -> dict[str, Any]:
    """The well-known comparison, under whatever has been chosen explicitly."""
    usual = {"leaky_relu": {"alpha": 0.1}, "elu": {"alpha": 0.2}, "selu": {"alpha": 1.0, "gamma": 0.5}}
    merged = {name: usual.get(name, {}) | params.get(name, {}) for name in usual | params}
    return {"params": merged, "x_range": x_range or (-10, 10), "y_range": y_range or (-1, 1.6), **others}


def curves(activations: Sequence[str], params: Settings, x_range: Range = None, y_range: Range = None) -> Figure:
    low, high = x_range or (-4, 3)
    figure, x = Figure((10, 4), layout="constrained"), np.linspace(low, high, 2001)
    values, gradients = figure.subplots(1, 2)
    for at, name in enumerate(activations or ACTIVATIONS):
        chosen, style = _chosen(name, params), {"linestyle": DASHES[at % len(DASHES)], "linewidth": 2}
        values.plot(x, functions.forward(name, x, **chosen), label=_label(name, chosen), **style)
        dx = functions.backward(name, np.ones_like(x), x, **chosen)
        dx = dx[0] if isinstance(dx, tuple) else dx
        dx[np.flatnonzero(np.diff(x > 0))] = np.nan  # a gap where the gradient jumps
        gradients.plot(x, dx, **style)
    for axes, title in ((values, "activation"), (gradients, "gradient")):
        axes.set(title=title, xlabel="x", xlim=(x[0], x[-1]))
        axes.grid(alpha=0.3)
    values.set_ylim(y_range)
    values.legend(loc="upper left")
    return figure


def errors(activations: Sequence[str], params: Settings, x_range: Range = None, y_range: Range = None) -> Figure:
    """float32 forward: the worst error in each short stretch of x. By default, negative x on a logarithmic axis."""
    from ..models.exporting import export
    from ..ort import runtime

    names = activations or [name for name, activation in ACTIVATIONS.items() if activation.exponential]
    figure, stretches = Figure((5 * len(names), 3.6), layout="constrained"), 400
    spaced = np.linspace(*x_range, stretches * 500) if x_range else -np.geomspace(30, 1e-10, stretches * 500)
    x = spaced.astype(np.float32)
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False, sharey=True)[0], strict=True):
        chosen = _chosen(name, params)
        exact = getattr(reference, name)(x, **chosen, exact=True)
        stock = runtime.run(runtime.session(export(name, **chosen).SerializeToString()), {"x": x})[0]
        for label, y in (("stock ONNX Runtime", stock), ("onnx-act", functions.forward(name, x, **chosen))):
            axes.plot(x[::500], ulp_error(y, exact).reshape(stretches, -1).max(1), label=label)
        axes.set_yscale("symlog", linthresh=1)
        if not x_range:
            axes.set_xscale("symlog", linthresh=1e-10)
            axes.set(xticks=-(10.0 ** np.arange(-9, 2, 2)), xlim=(x[0], x[-1]))
        axes.set(title=_label(name, chosen), xlabel="x")
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="float32 error in ULP", ylim=y_range or (0, None))
    figure.axes[0].legend()
    return figure


def save(figure: Figure, path: Path) -> None:
    with files.staged(path) as scratch:
        figure.savefig(scratch, dpi=110, format=path.suffix[1:].lower())


def _chosen(name: str, params: Settings) -> dict[str, Any]:
    activation = find(name)
    return ({"slope": PLOTTED_SLOPE} if activation.has_slope else {}) | dict(activation.defaults) | params.get(name, {})


def _label(name: str, chosen: dict[str, float]) -> str:
    return ", ".join([name, *(f"{SYMBOLS.get(key, key)} = {value:.3g}" for key, value in chosen.items())])

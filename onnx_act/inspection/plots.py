"""The activations' curves, and their errors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from onnx_act_kernels import files

from ..arrays import dispatch
from ..build import host
from ..definitions.activation import Entry
from ..definitions.catalogue import ACTIVATIONS, entries, find
from ..reference.widening import widened
from ..validation import exact
from ..validation.ulp import ulp_error

Range = tuple[float, float] | None
Settings = dict[str, dict[str, float]]
PLOTTED = {"slope": 0.25}
"""Not the initial 0.1, which would hide PReLU behind LeakyReLU."""
CLASSIC = {
    "relu": {},
    "leaky_relu": {"alpha": 0.1},
    "prelu": {},
    "elu": {"alpha": 0.2},
    "selu": {"alpha": 1.0, "gamma": 0.5},
}
ERRORS_BY_DEFAULT = ("elu", "selu")
PANELS_PER_ROW = 4
JUMP = 0.05
"""A larger change of the gradient from one point to the next, as a share of its greatest size, is drawn as a gap."""
SYMBOLS = {"alpha": "α", "beta": "β", "gamma": "γ", "lambd": "λ"}
DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))


def classic(activations: Sequence[str], params: Settings, x_range: Range, y_range: Range) -> dict[str, Any]:
    """The well-known comparison, under whatever has been chosen explicitly."""
    merged = {name: CLASSIC.get(name, {}) | params.get(name, {}) for name in CLASSIC | params}
    ranges = {"x_range": x_range or (-10, 10), "y_range": y_range or (-1, 1.6)}
    return {"activations": activations or list(CLASSIC), "params": merged, **ranges}


def curves(activations: Sequence[str], params: Settings, x_range: Range = None, y_range: Range = None) -> Figure:
    """A few share one pair of axes. More get a panel each, with the gradient dashed."""
    names, (low, high) = activations or list(ACTIVATIONS), x_range or (-4, 3)
    host.prepare(entries(names, dtypes=["float64"]))
    x = np.linspace(low, high, 2001)
    if len(names) > len(DASHES):
        figure, panels = _panels(len(names), width=3.2, height=2.3)
        for name, axes in zip(names, panels, strict=True):
            y, dx = _values_and_gradient(name, x, _chosen(name, params))
            axes.plot(x, y, linewidth=2, label="activation")
            axes.plot(x, dx, linestyle="--", label="gradient")
            axes.set(xlim=(low, high), ylim=y_range)
            axes.set_title(_label(name, _chosen(name, params)), fontsize=10)
        panels[0].legend(loc="upper left")
        return figure
    figure, (values, gradients) = _panels(2, width=5, height=4)
    for name, dashes in zip(names, DASHES, strict=False):
        y, dx = _values_and_gradient(name, x, _chosen(name, params))
        values.plot(x, y, label=_label(name, _chosen(name, params)), linestyle=dashes, linewidth=2)
        gradients.plot(x, dx, linestyle=dashes, linewidth=2)
    for axes, title in ((values, "activation"), (gradients, "gradient")):
        axes.set(title=title, xlabel="x", xlim=(low, high))
    values.set_ylim(y_range)
    values.legend(loc="upper left")
    return figure


def errors(activations: Sequence[str], params: Settings, x_range: Range = None, y_range: Range = None) -> Figure:
    """float32 forward: the worst error in each short stretch of x. By default, negative x on a logarithmic axis."""
    from ..benchmarks.stock_models import float_model
    from ..ort import runtime

    names, stretches = activations or ERRORS_BY_DEFAULT, 400
    figure, panels = _panels(len(names), width=5, height=3.6, share_y=True)
    spaced = np.linspace(*x_range, stretches * 500) if x_range else -np.geomspace(30, 1e-10, stretches * 500)
    x = spaced.astype(np.float32)
    for name, axes in zip(names, panels, strict=True):
        entry, chosen = Entry(find(name), "forward", "float32"), _chosen(name, params)
        tensors = _tensors(entry, x, chosen)
        scalars = {key: chosen[key] for key in entry.params}
        with np.errstate(all="ignore"):
            (expected,) = exact.per_element(entry, {key: widened(v, x.dtype) for key, v in (tensors | scalars).items()})
        session = runtime.session(float_model(entry, tensors, scalars).SerializeToString())
        (stock,) = runtime.run(session, {key: tensors[key] for key in entry.signature.elements})
        for label, y in (("stock ONNX Runtime", stock), ("onnx-act", dispatch.call(entry, tensors | scalars)[0])):
            axes.plot(x[::500], ulp_error(y, expected).reshape(stretches, -1).max(1), label=label)
        axes.set_yscale("symlog", linthresh=1)
        if not x_range:
            axes.set_xscale("symlog", linthresh=1e-10)
            axes.set(xticks=-(10.0 ** np.arange(-9, 2, 2)), xlim=(x[0], x[-1]))
        axes.set(title=_label(name, chosen), xlabel="x")
    panels[0].set(ylabel="float32 error in ULP", ylim=y_range or (0, None))
    panels[0].legend()
    return figure


def save(figure: Figure, path: Path) -> None:
    with files.staged(path) as scratch:
        figure.savefig(scratch, dpi=110, format=path.suffix[1:].lower())


def _panels(count: int, width: float, height: float, share_y: bool = False) -> tuple[Figure, list[Any]]:
    columns, rows = min(count, PANELS_PER_ROW), -(-count // PANELS_PER_ROW)
    figure = Figure((width * columns, height * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, sharey=share_y).flat)
    for axes in panels[count:]:
        axes.remove()
    for axes in panels[:count]:
        axes.grid(alpha=0.3)
    return figure, panels[:count]


def _chosen(name: str, params: Settings) -> dict[str, float]:
    activation = find(name)
    broadcasts = {key: PLOTTED.get(key, float(np.mean(value))) for key, value in activation.broadcasts.items()}
    return broadcasts | dict(activation.defaults) | params.get(name, {})


def _tensors(entry: Entry, x: np.ndarray, chosen: dict[str, float]) -> dict[str, Any]:
    """dy and a gate's value are 1."""
    elements = {name: x if name == "x" else np.ones_like(x) for name in entry.signature.elements}
    return elements | {name: np.array([chosen[name]], x.dtype) for name in entry.signature.broadcasts}


def _values_and_gradient(name: str, x: np.ndarray, chosen: dict[str, float]) -> tuple[np.ndarray, np.ndarray]:
    y, dx = (
        dispatch.call(entry, chosen | _tensors(entry, x, chosen))[0] for entry in entries([name], dtypes=["float64"])
    )
    with np.errstate(invalid="ignore"):
        dx[np.flatnonzero(np.abs(np.diff(dx)) > JUMP * np.nanmax(np.abs(dx)))] = np.nan
    return y, dx


def _label(name: str, chosen: dict[str, float]) -> str:
    return ", ".join([find(name).name, *(f"{SYMBOLS.get(key, key)} = {value:.3g}" for key, value in chosen.items())])

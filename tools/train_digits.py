"""Train one small network with each activation on scikit-learn's digits, and test the usual claims about them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import networks
import onnx_act as oa
from onnx_act import torch as layers
from onnx_act.cli import main, options
from onnx_act.cli.output import table
from onnx_act.inspection.plots import save
from onnx_act.models import loading, saving
from onnx_act.progress import track

WIDTH, DEPTH, BATCH = 64, 4, 64
RATE, HIGH_RATE, TARGET_LOSS, NOISE = 0.01, 0.3, 0.1, 1.0
LAYERS: dict[str, Callable[[], Any]] = {
    "ReLU": layers.ReLU,
    "LeakyReLU": layers.LeakyReLU,
    "PReLU": lambda: layers.PReLU(WIDTH),
    "ELU": layers.ELU,
    "SELU": layers.SELU,
}
MEASURES = {
    "accuracy": "{:.1%}",
    "with noise": "{:.1%}",
    f"epochs to loss {TARGET_LOSS}": "{:.1f}",
    "mean activation": "{:+.2f}",
    "dead units": "{:.1%}",
    "dead at high rate": "{:.1%}",
    "accuracy at high rate": "{:.1%}",
}


def digits(seed: int) -> list[Any]:
    """Training and test images, standardised, then their labels."""
    images, labels = load_digits(return_X_y=True)
    train, test, *targets = train_test_split(
        images.astype(np.float32), labels, test_size=0.3, random_state=seed, stratify=labels
    )
    return [
        torch.from_numpy(array)
        for array in (*((part - train.mean(0)) / train.std() for part in (train, test)), *targets)
    ]


def train(name: str, x: Any, labels: Any, seed: int, rate: float, epochs: int) -> tuple[Any, list[float]]:
    """For one seed every activation gets the same weights, scaled for it: LeCun's for SELU, He's for the others."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(part for _ in range(DEPTH) for part in (nn.Linear(WIDTH, WIDTH), LAYERS[name]())), nn.Linear(WIDTH, 10)
    )
    for linear in model[::2]:
        nn.init.kaiming_normal_(linear.weight, nonlinearity="linear" if name == "SELU" else "relu")
        nn.init.zeros_(linear.bias)
    optimiser, losses = torch.optim.SGD(model.parameters(), rate, momentum=0.9), []
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), labels[batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5)  # or the high rate would only show overflow
            optimiser.step()
        losses.append(nn.functional.cross_entropy(model(x), labels).item())
    return model.requires_grad_(False), losses


def hidden(model: Any, x: Any) -> Any:
    """The outputs of all activations, side by side."""
    return torch.cat([model[: 2 * depth + 2](x) for depth in range(DEPTH)], 1)


def trial(name: str, seed: int, epochs: int) -> tuple[list[float], list[float], Any]:
    x, test, labels, answers = digits(seed)
    (model, losses), (rushed, _) = (train(name, x, labels, seed, rate, epochs) for rate in (RATE, HIGH_RATE))
    noisy = test + NOISE * torch.randn(test.shape, generator=torch.Generator().manual_seed(seed))

    def accuracy(network: Any, images: Any) -> float:
        return (network(images).argmax(1) == answers).float().mean().item()

    def dead(network: Any) -> float:
        inputs = torch.cat([network[: 2 * depth + 1](x) for depth in range(DEPTH)], 1)
        return (~(inputs > 0).any(0)).float().mean().item()

    reached = next((epoch for epoch, loss in enumerate(losses, 1) if loss < TARGET_LOSS), epochs + 1)
    measured = [accuracy(model, test), accuracy(model, noisy), reached, hidden(model, x).mean().item()]
    return [*measured, dead(model), dead(rushed), accuracy(rushed, test)], losses, model


@click.command(help=__doc__, epilog="Example: python tools/train_digits.py --seeds 3")
@click.option("--seeds", type=click.IntRange(1), default=10, show_default=True)
@click.option("--epochs", type=click.IntRange(1), default=20, show_default=True)
@click.option(
    "-o", "--output", type=options.PATH, default="build/digits", show_default=True, help="For models and a figure."
)
def run(seeds: int, epochs: int, output: Path) -> None:
    torch.set_num_threads(1)
    figure, rows, test = Figure((10, 3.4), layout="constrained"), [], digits(0)[1]
    curves, deaths = figure.subplots(1, 2)
    for name in track(list(LAYERS), "training"):
        measured, losses, models = zip(*(trial(name, seed, epochs) for seed in range(seeds)), strict=True)
        means, spreads = np.mean(measured, 0), np.std(measured, 0)
        cells = (
            f"{form.format(mean)} ± {form.replace('+', '').format(spread)}"
            for form, mean, spread in zip(MEASURES.values(), means, spreads, strict=True)
        )
        curves.semilogy(range(1, epochs + 1), np.median(losses, 0), label=name)
        deaths.plot([name] * seeds, [100 * row[5] for row in measured], "o", alpha=0.6)

        original, faster = output / f"{name}.onnx", output / f"{name}_optimised.onnx"
        saving.save(loading.Model(networks.export(models[0], tuple(test.shape))), original)
        saving.save(loading.Model(oa.optimize(original)), faster)
        oa.testing.assert_same_model(faster, original, inputs={"x": test.numpy()})
        rows.append((name, *cells, "valid"))
    table(("", *MEASURES, "optimised export"), rows)
    curves.set(
        xlabel="epoch", title=f"training loss at rate {RATE}, median of {seeds} seeds", xticks=range(0, epochs + 1, 5)
    )
    deaths.set(ylabel="% of units", title=f"never positive after training at rate {HIGH_RATE}")
    curves.legend()
    save(figure, output / "training.png")


if __name__ == "__main__":
    main(command=run)

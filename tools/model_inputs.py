"""The inputs that the benchmarks time each model with, by the start of its file's name."""

from pathlib import Path

import numpy as np

from onnx_act.models.loading import Model
from onnx_act.validation.inputs import Feed, feeds_for

SHAPES = {
    "picodet_layout": (1, 3, 800, 608),
    "ppocr4_rec": (1, 3, 48, 320),
    "ppocr_cls": (1, 3, 48, 192),
    "ppocr6_det": (1, 3, 480, 640),
    "efficientnet": (1, 3, 224, 224),
    "darknet_mish": (1, 3, 256, 256),
    "codec_snake": (1, 192, 47),
    "spectrogram_selu": (1, 1, 24, 400),
    "upscaler_prelu": (1, 3, 96, 96),
}
# Stock PRelu's speed depends on the signs that reach it, so these image models get inputs in their own range.
RANGES = {"minifasnet": 255, "upscaler": 1}


def feed_for(path: Path, model: Model) -> Feed:
    """NAME.npz beside the model if there is one, and otherwise generated values."""
    if path.with_suffix(".npz").exists():
        return feeds_for(model, path.with_suffix(".npz"))[0]
    shape = next((shape for name, shape in SHAPES.items() if path.stem.startswith(name)), None)
    feed = feeds_for(model, shapes={"": shape} if shape else None)[0]
    if top := RANGES.get(path.stem.partition("_")[0]):
        return {name: np.random.default_rng(0).uniform(0, top, x.shape).astype(x.dtype) for name, x in feed.items()}
    return feed

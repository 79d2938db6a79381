"""Networks with random weights for the benchmarks, unlike the models that the rewrites were developed on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Activation = Callable[[int], Any]


class Residual(nn.Sequential):
    def forward(self, input: Any) -> Any:
        return input + super().forward(input)


class ChannelsLast(nn.Sequential):
    def forward(self, input: Any) -> Any:
        return super().forward(input.permute(0, 3, 1, 2))


def prelu(channels: int) -> Any:
    layer = nn.PReLU(channels)
    nn.init.uniform_(layer.weight, 0.05, 0.4)
    return layer


def unit(inputs: int, outputs: int, size: int, activation: Activation | None, stride: int = 1, groups: int = 1) -> Any:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *([activation(outputs)] if activation else []))


def head(channels: int) -> list[Any]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]


def mobile_face_net() -> Any:
    layers, channels = [unit(3, 64, 3, prelu, 2), unit(64, 64, 3, prelu, groups=64)], 64
    for outputs, expansion, count in ((64, 2, 5), (128, 2, 7), (128, 4, 3)):
        for at in range(count):
            wide = channels * expansion
            block = [
                unit(channels, wide, 1, prelu),
                unit(wide, wide, 3, prelu, 1 if at else 2, wide),
                unit(wide, outputs, 1, None),
            ]
            layers.append(Residual(*block) if at else nn.Sequential(*block))
            channels = outputs
    return nn.Sequential(*layers, unit(channels, 512, 1, prelu), *head(512))


def res_net(activation: Activation) -> Any:
    layers, channels = [unit(3, 32, 3, activation, 2)], 32
    for outputs in (32, 64, 128):
        layers.append(unit(channels, outputs, 3, activation, 2))
        for _ in range(2):
            layers += [
                Residual(unit(outputs, outputs, 3, activation), unit(outputs, outputs, 3, None)),
                activation(outputs),
            ]
        channels = outputs
    return nn.Sequential(*layers, *head(channels))


def odd_channels() -> Any:
    pool = nn.MaxPool2d(2)
    convolutions = [unit(3, 10, 3, prelu), pool, unit(10, 28, 3, prelu), pool, unit(28, 45, 1, prelu), pool]
    return ChannelsLast(*convolutions, nn.Flatten(), nn.Linear(45 * 36, 128), prelu(128), nn.Linear(128, 4))


def perceptron() -> Any:
    return nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.SELU())))


NETWORKS: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "mobile_face_net": (mobile_face_net, (1, 3, 112, 112)),
    "resnet_elu": (lambda: res_net(lambda _: nn.ELU()), (1, 3, 128, 128)),
    "resnet_relu": (lambda: res_net(lambda _: nn.ReLU()), (1, 3, 128, 128)),
    "odd_channels_last": (odd_channels, (8, 48, 48, 3)),
    "perceptron_selu": (perceptron, (256, 64)),
}


def export(network: Any, shape: tuple[int, ...]) -> Any:
    program = torch.onnx.export(network.eval(), (torch.randn(shape),), input_names=["x"], dynamo=True, verbose=False)
    return program.model_proto

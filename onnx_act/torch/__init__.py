"""Drop-in PyTorch layers on our kernels, for the CPU and CUDA."""

from .functional import elu, leaky_relu, prelu, relu, selu
from .modules import ELU, SELU, LeakyReLU, PReLU, ReLU, convert

__all__ = ["ELU", "SELU", "LeakyReLU", "PReLU", "ReLU", "convert", "elu", "leaky_relu", "prelu", "relu", "selu"]

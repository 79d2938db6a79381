"""Runs the CUDA kernels. Needs a driver, but no TVM once there is a bundle."""

from .launcher import use_bundle

__all__ = ["use_bundle"]

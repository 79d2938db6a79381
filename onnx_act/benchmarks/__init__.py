"""Timing, shared by `onnx-act bench`, `optimize` and the scripts in tools/."""

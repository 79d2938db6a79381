"""Turns element-wise formulas into machine code with TVM. Knows nothing of ONNX, and is not a public API."""

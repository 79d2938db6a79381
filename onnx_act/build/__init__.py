"""Builds machine code from definitions: for this machine, for ONNX Runtime, and as bundles for other targets."""

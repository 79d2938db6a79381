"""ONNX Runtime: the custom-op library, the session and the model rewrites."""

"""The activations on the arrays of NumPy, CuPy and PyTorch."""

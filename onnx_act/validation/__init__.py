"""Checks kernels, bundles and models against the NumPy reference."""

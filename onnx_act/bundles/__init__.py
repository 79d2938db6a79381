"""Stand-alone kernel bundles for CPU and CUDA targets."""

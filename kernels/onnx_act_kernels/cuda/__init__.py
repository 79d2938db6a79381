"""CUDA schedules and their launch geometry. `architectures`, `geometry`, `nvrtc` and `sizes` need no TVM."""

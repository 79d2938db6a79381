"""CUDA schedules and their launch geometry. Only `geometry` and `nvrtc` can be imported without TVM."""

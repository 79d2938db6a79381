"""Which code runs on which GPU, by NVIDIA's rules. An architecture is a compute capability without its point."""

from collections.abc import Iterable

TEGRA = frozenset((53, 62, 72, 87, 88, 101, 110))
"""The systems on a chip, such as Orin (87) and Thor (110, or 101 in CUDA 12)."""


def runs_cubin(gpu: int, built_for: int) -> bool:
    """A desktop GPU also runs the machine code of earlier desktop ones in its generation. A Tegra runs only its own."""
    if gpu in TEGRA or built_for in TEGRA:
        return built_for == gpu
    return built_for // 10 == gpu // 10 and built_for <= gpu


def images_for(gpu: int, available: Iterable[int]) -> list[tuple[int, str]]:
    """Up to two to try in turn, each an architecture with "cubin" or "ptx". The driver compiles PTX for later GPUs."""
    earlier = sorted(built_for for built_for in available if built_for <= gpu)
    cubins = [(built_for, "cubin") for built_for in earlier if runs_cubin(gpu, built_for)]
    return cubins[-1:] + [(built_for, "ptx") for built_for in earlier[-1:]]

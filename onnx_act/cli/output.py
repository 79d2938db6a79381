"""What the commands print."""

import sys
from collections.abc import Iterable, Sequence

import click

from ..documents import printable


def example(*commands: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  onnx-act {command}" for command in commands)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Styled on a terminal. Elsewhere it is plain, and no line is wrapped."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
        for row in (header, *cells):
            click.echo("  ".join(map(str.ljust, row, widths, strict=False)).rstrip())
        return
    from rich import box, console, text
    from rich.table import Table

    styled = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in cells:
        styled.add_row(*map(text.Text, row))
    console.Console().print(styled)


def ulp(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}" if value < 1000 else f"{value:.2g}"

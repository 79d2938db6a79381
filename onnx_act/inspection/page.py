"""An inspection as table cells, and as one HTML file with nothing to fetch."""

from html import escape
from typing import Any

from ..benchmarks.timing import duration
from ..documents import printable

COLUMNS = ("node", "activation", "of run time", "we save", "output mean", "dead", "saturated", "slopes")
NOTES = (
    "Times are for stock ONNX Runtime on one thread; an activation that it fuses has none of its own. "
    "What we save is that time less our kernel's on the same tensor. "
    "The output mean is the bias shift passed to the next layer. A channel is dead if no input to it was positive, "
    "and saturated if all were below −3. In the histograms, values left of zero are orange."
)
STYLE = """
body { font: 14px system-ui, sans-serif; margin: 2em; color: #222 }
p { max-width: 60em } table { border-collapse: collapse }
th, td { padding: 4px 10px; text-align: right; border-bottom: 1px solid #ddd; white-space: nowrap }
th { position: sticky; top: 0; background: #fff }
:is(th, td):nth-child(-n+2) { text-align: left }
td:first-child { white-space: normal; overflow-wrap: anywhere; min-width: 24em }
svg text { font-size: 10px; fill: #555 }
"""
WIDTH, HEIGHT = 160, 34


def table(found: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, without the columns that would be empty."""
    rows = [_cells(row) for row in _dearest_first(found)]
    used = [at for at in range(len(COLUMNS)) if any(row[at] for row in rows)]
    return [COLUMNS[at] for at in used], [[row[at] for at in used] for row in rows]


def _dearest_first(found: dict[str, Any]) -> list[dict[str, Any]]:
    return sorted(found["activations"], key=lambda row: row["time_share"], reverse=True)


def _cells(row: dict[str, Any]) -> list[str]:
    def shown(key: str, form: str) -> str:
        return "" if row[key] is None else format(row[key], form)

    slopes = "{:.3g} to {:.3g}".format(*row["slope_range"]) if row["slope_range"] else ""
    shares = shown("time_share", ".1%"), shown("gain_share", ".1%")
    return [
        row["node"],
        row["kernel"],
        *shares,
        shown("output_mean", "+.3g"),
        shown("dead_share", ".0%"),
        shown("saturated_share", ".0%"),
        slopes,
    ]


def headline(found: dict[str, Any]) -> str:
    if not found["activations"]:
        return "This model has none of our activations."
    share, (stock, ours) = sum(row["time_share"] for row in found["activations"]), found["seconds"].values()
    text = f"The activations take {share:.0%} of {duration(stock)}; "
    text += f"onnx_act.InferenceSession runs it {stock / ours:.2f}× as fast."
    if found["generated_inputs"]:
        text += " The inputs were generated: give real ones with --inputs before trusting the values."
    return text


def render(found: dict[str, Any]) -> str:
    columns, texts = table(found)
    rows = []
    for row, cells in zip(_dearest_first(found), texts, strict=True):
        charts = [_chart(row["histograms"][name]) if name in row["histograms"] else "" for name in ("input", "output")]
        rows.append("".join(f"<td>{cell}</td>" for cell in (*(escape(printable(cell)) for cell in cells), *charts)))
    title = escape(printable(found["model"]))
    header = "".join(f"<th>{name}</th>" for name in (*columns, "input", "output"))
    body = "\n".join(f"<tr>{row}</tr>" for row in (header, *rows))
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>\n'
        f"<h1>Activations in {title}</h1>\n<p><b>{escape(headline(found))}</b></p>\n"
        f"<p>{NOTES}</p>\n<table>\n{body}\n</table></html>\n"
    )


def _chart(histogram: dict[str, Any]) -> str:
    low, high, counts = histogram["low"], histogram["high"], histogram["counts"]
    width, tallest, parts = WIDTH / len(counts), max(*counts, 1), []
    for at, count in enumerate(counts):
        height = HEIGHT * (count / tallest) ** 0.5  # a square root keeps the tails visible
        colour = "#e08214" if low + (at + 0.5) * (high - low) / len(counts) < 0 else "#3b6fb6"
        parts.append(
            f'<rect x="{at * width:g}" y="{HEIGHT - height:.1f}" '
            f'width="{width:g}" height="{height:.1f}" fill="{colour}"/>'
        )
    parts.append(
        f'<text y="{HEIGHT + 11}">{low:.3g}</text>'
        f'<text x="{WIDTH}" y="{HEIGHT + 11}" text-anchor="end">{high:.3g}</text>'
    )
    return f'<svg width="{WIDTH}" height="{HEIGHT + 13}" role="img">{"".join(parts)}</svg>'

"""Draws a group's results as a bar chart in SVG."""

from collections.abc import Callable
from dataclasses import dataclass
from xml.sax.saxutils import escape

Row = dict[str, str | float]

OUR_COLOURS = ["#1f5fb0", "#5b9be6", "#a3c8f2", "#27a39a"]
PEER_COLOURS = ["#e39a2d", "#d1513f", "#8e6bb8", "#7a8088", "#8a9a3b", "#a5714e"]

WIDTH, LONGEST_BAR, BAR, LINE, GAP = 820, 380, 14, 15, 12
LETTER = 6.8  # The mean width of a letter, for leaving room.


@dataclass(frozen=True)
class Chart:
    title: str
    # The columns that get a bar. Those that the results lack are left out.
    ours: tuple[str, ...]
    peers: tuple[str, ...] = ()
    # The columns that name a case, and those whose figures stand below its name.
    case: tuple[str, ...] = ("Case",)
    notes: tuple[str, ...] = ()
    # Columns that the page leaves out, since they follow from the others.
    derived: tuple[str, ...] = ()
    # What the figure 1 stands for. With it all cases share one scale; without, each has its own.
    one: str | None = None
    regroup: Callable[[list[Row]], list[Row]] = list


def cell(value: str | float) -> str:
    if isinstance(value, float):
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return str(value)


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{" " * bool(style)}{style}>{escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{max(width, 1):.0f}" height="{height:.0f}"'
    return f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{colour}"/>'


def _labels(chart: Chart, row: Row) -> list[str]:
    names = [cell(row[column]).replace("`", "") for column in chart.case]
    return names + [f"{column}: {cell(row[column])}" for column in chart.notes if column in row]


def draw(chart: Chart, rows: list[Row], machine: str) -> str:
    """Each bar carries its figure and its name, so the chart needs no table and no legend."""
    colours = dict(zip(chart.ours, OUR_COLOURS, strict=False))
    colours |= dict(zip(chart.peers, PEER_COLOURS, strict=False))
    cases = [{name: float(row[name]) for name in colours if name in row} for row in rows]
    largest = max(1, *(figure for bars in cases for figure in bars.values()))
    left = 24 + LETTER * max(len(label) for row in rows for label in _labels(chart, row))
    grey = 'fill="#666"'

    parts, top = [], 58
    y = top
    for row, bars in zip(rows, cases, strict=True):
        labels = _labels(chart, row)
        for k, label in enumerate(labels):
            style = 'text-anchor="end"' + f" {grey}" * (k >= len(chart.case))
            parts.append(_text(left - 10, y + 11 + LINE * k, label, style))
        scale = LONGEST_BAR / (largest if chart.one else max(bars.values()))
        for k, (name, figure) in enumerate(bars.items()):
            parts.append(_box(left, y + BAR * k, scale * figure, BAR - 1, colours[name]))
            x, line = left + scale * figure + 5, y + BAR * k + 11
            parts.append(_text(x, line, cell(figure), 'font-weight="bold"'))
            parts.append(_text(x + 38, line, name.removesuffix(", ms"), grey))
        y += max(BAR * len(bars), LINE * len(labels)) + GAP

    if chart.one:
        x = left + LONGEST_BAR / largest
        parts.insert(0, _box(x, top - 6, 1, y - top, "#bbb"))
        parts.append(_text(x, top - 12, f"1 = {chart.one}", f'text-anchor="middle" {grey}'))
    else:
        parts.append(_text(12, 40, "Each case has a scale of its own.", grey))
    parts.append(_text(12, 22, chart.title, 'font-size="14" font-weight="bold"'))
    parts.append(_text(12, y + 10, f"Measured on {machine}.", grey))

    width, height = max(WIDTH, round(left) + LONGEST_BAR + 180), y + 22
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = 'font-family="sans-serif" font-size="12" fill="#222"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([head, _box(0, 0, width, height, "#fff"), *parts, "</svg>\n"])

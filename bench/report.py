"""Results as Markdown and as a chart, and their places in the docs."""

import re
from pathlib import Path
from xml.sax.saxutils import escape

from timing import OURS, Row, Table

SERIES = {OURS: "#2a78d6", "NumPy": "#e39a2d", "PyTorch": "#d1513f", "torch.compile": "#7a8088"}


def cell(value: str | float) -> str:
    if isinstance(value, float):
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "**missed**" if value == "missed" else str(value)


def grid(rows: list[Row]) -> str:
    """Padded, so that it reads well in a terminal too."""
    columns = list(dict.fromkeys(name for row in sorted(rows, key=len)[::-1] for name in row))
    lines = [columns, *([cell(row.get(name, "")) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def markdown(table: Table) -> str:
    return "\n".join(grid(rows) for rows in (table.rows, table.goals) if rows)


def chart(table: Table, title: str) -> str:
    """A bar for each library in each case, as an SVG image."""
    names = [name for name in SERIES if any(name in row for row in table.rows)]
    left, top, width, bar = 140, 58, 480, 6
    pitch = bar * len(names) + 7
    bottom = top + pitch * len(table.rows)
    most = max(1, *(float(row.get(name, 0)) for row in table.rows for name in names))

    def x_of(score: float) -> int:
        return round(left + width * score / most)

    def text(x: int, y: int, words: object, anchor: str = "start") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(str(words))}</text>'

    def box(x: int, y: int, w: int, h: int, colour: str) -> str:
        return f'<rect x="{x}" y="{y}" width="{w}" height="{h}" fill="{colour}"/>'

    size = (left + width + 45, bottom + 24)
    parts = [box(0, 0, *size, "#fff"), text(12, 20, title)]
    for k, name in enumerate(names):
        parts += [
            box(left + 110 * k, 34, 10, 10, SERIES[name]),
            text(left + 110 * k + 15, 43, name),
        ]
    for tick in (k / 2 for k in range(int(2 * most) + 1)):
        parts.append(box(x_of(tick), top - 4, 1, bottom - top + 4, "#555" if tick == 1 else "#ddd"))
        parts.append(
            text(x_of(tick), bottom + 14, "memcpy" if tick == 1 else f"{tick:g}", "middle")
        )
    for i, row in enumerate(table.rows):
        y = top + pitch * i
        parts.append(text(left - 8, y + pitch // 2, row["Case"], "end"))
        for k, name in enumerate(names):
            length = x_of(float(row.get(name, 0))) - left
            parts.append(box(left, y + bar * k, length, bar - 1, SERIES[name]))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{size[0]}" height="{size[1]}"'
    style = 'font-family="sans-serif" font-size="12" fill="#222">'
    return "\n".join([f"{head} {style}", *parts, "</svg>\n"])


def fill_in(page: Path, slot: str, content: str) -> None:
    """Replaces what stands between `<!-- slot -->` and `<!-- end -->`."""
    pattern = rf"(?s)(<!-- {re.escape(slot)} -->\n).*?(<!-- end -->)"
    text, count = re.subn(
        pattern, lambda found: f"{found[1]}\n{content}\n{found[2]}", page.read_text()
    )
    if count == 0:
        text += f"\n<!-- {slot} -->\n\n{content}\n<!-- end -->\n"
    page.write_text(text)

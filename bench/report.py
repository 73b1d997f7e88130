"""Puts the results in bench/results/ into docs/performance.md, as charts and tables.

`bench/run.sh --update-docs` records new results and calls this. To redraw the page without
measuring, run `python3 bench/report.py`.
"""

import json
import re
from pathlib import Path

from chart import Chart, Row, cell, draw

RESULTS = Path(__file__).resolve().parent / "results"
PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"


def _speedups_by_layer(rows: list[Row]) -> list[Row]:
    layers: dict[str | float, Row] = {}
    for row in rows:
        layer = layers.setdefault(row["Layer"], {"Case": row["Layer"]})
        layer[f"{row['Shape']}, {row['Dtype']}"] = row["Speedup"]
    return list(layers.values())


OURS = ("stridemesh",)
COPY_PEERS = ("NumPy", "PyTorch", "torch.compile", "JAX")
LIMIT = "time relative to the limit (shorter is better)"
TRANSFERS = ("Transfer", "copy_state_dict_", "reshard_into")
MODELS = {
    "peers": ("all_to_all by hand", "redistribute", "full_tensor"),
    "case": ("Model",),
    "notes": ("Tensors", "Limit, ms"),
}
MATRICES = {
    "peers": ("MPI_Alltoallw", "mpi4py-fft", "DTensor", "JAX"),
    "case": ("Size",),
    "notes": ("Limit, µs",),
}

# By group. The columns that a chart does not show follow it as a table.
CHARTS = {
    "read": Chart(
        "Strided copies: speed relative to the baseline (longer is better)",
        OURS,
        COPY_PEERS,
        one="the baseline",
    ),
    **{
        f"classes-{group}": Chart(
            f"Copies of {size}: speed relative to the baseline (longer is better)",
            OURS,
            COPY_PEERS,
            one="the baseline",
        )
        for group, size in [("large", "100 MiB"), ("medium", "5 MiB"), ("small", "400 KiB")]
    },
    "indexing": Chart(
        "Indexing and elementwise ops: speed relative to the baseline (longer is better)",
        OURS,
        ("NumPy", "PyTorch", "torch.compile"),
        one="the baseline",
    ),
    "compute": Chart(
        "Layers: speed relative to the faster of PyTorch and torch.compile (longer is better)",
        tuple(f"{s}, {d}" for s in ("96 x 768", "2048 x 3072") for d in ("float32", "bfloat16")),
        one="the faster peer",
        regroup=_speedups_by_layer,
    ),
    "llama-block": Chart(
        "A Llama block on two ranks, forward and backward: ms (shorter is better)",
        ("stridemesh, ms",),
        ("DTensor, compiled, ms", "DTensor, ms"),
        derived=("Speed over the best",),
    ),
    "llama-decoding": Chart(
        "Greedy decoding of SmolLM2-135M-Instruct: ms (shorter is better)",
        ("stridemesh, ms",),
        ("transformers, ms",),
        derived=("Speed over the best",),
    ),
    "models": Chart(f"A model, under mpirun: {LIMIT}", TRANSFERS, **MODELS),
    "models-torchrun": Chart(f"A model, under torchrun: {LIMIT}", TRANSFERS, **MODELS),
    "transposes": Chart(f"Rows to columns, under mpirun: {LIMIT}", TRANSFERS, **MATRICES),
    "transposes-torchrun": Chart(
        f"Rows to columns, under torchrun: {LIMIT}", TRANSFERS, **MATRICES
    ),
    "files": Chart(
        f"Saves and loads, under torchrun: {LIMIT}",
        ("stridemesh", "stridemesh.torch", "without checksums"),
        ("DCP", "safetensors"),
        case=("Work", "Model"),
        notes=("Limit, ms",),
    ),
}


def grid(rows: list[Row]) -> str:
    """A Markdown table. It is padded, so that it reads well in a terminal too."""
    columns = list(dict.fromkeys(name for row in sorted(rows, key=len)[::-1] for name in row))
    lines = [columns, *([cell(row.get(name, "")) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def record(device: str, group: str, machine: str, rows: list[Row]) -> None:
    """Keeps a group's figures, to the digits that the page shows."""
    rounded = [
        {k: float(cell(v)) if isinstance(v, float) else v for k, v in r.items()} for r in rows
    ]
    lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rounded)
    file = RESULTS / device / f"{group}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f'{{"machine": {json.dumps(machine)}, "rows": [\n{lines}\n]}}\n')


def _show(device: str, group: str, machine: str, rows: list[Row]) -> str:
    chart = CHARTS.get(group)
    if chart is None:
        return grid(rows)
    rows, image = chart.regroup(rows), f"charts/{group}-{device}.svg"
    (PAGE.parent / image).write_text(draw(chart, rows, machine))
    shown = {*chart.ours, *chart.peers, *chart.notes, *chart.derived}
    rest = [{name: value for name, value in row.items() if name not in shown} for row in rows]
    has_rest = any(len(row) > len(chart.case) for row in rest)
    return f"![{chart.title}]({image})\n" + f"\n{grid(rest)}" * has_rest


def _fill_in(text: str, slot: str, content: str) -> str:
    """Replaces what stands between `<!-- slot -->` and `<!-- end -->`, or adds both at the end."""
    start, end = f"<!-- {slot} -->\n", "<!-- end -->"
    if start not in text:
        text += f"\n{start}{end}\n"
    return re.sub(f"(?s){re.escape(start)}.*?{end}", lambda _: f"{start}\n{content}\n{end}", text)


def update_page() -> None:
    text = PAGE.read_text()
    groups_of: dict[str, list[str]] = {}
    for file in sorted(RESULTS.glob("*/*.json")):
        device, group, result = file.parent.name, file.stem, json.loads(file.read_text())
        content = _show(device, group, result["machine"], result["rows"])
        text = _fill_in(text, f"{device} {group}", content)
        groups_of.setdefault(result["machine"], []).append(f"`{group}`")
    machines = [{"Machine": name, "Groups": ", ".join(own)} for name, own in groups_of.items()]
    PAGE.write_text(_fill_in(text, "machines", grid(machines)))


if __name__ == "__main__":
    update_page()

"""Runs the benchmark. bench/run.sh builds what it needs, and docs/performance.md has the method."""

import argparse
import dataclasses
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import report
from memory import set_threads, torch
from timing import Settings, Table

# Each group's module and function.
ON_ONE_RANK = {
    "read": ("copies", "read"),
    **{f"classes-{size}": ("copy_classes", size) for size in ("large", "medium", "small")},
    "write": ("copies", "write"),
    "random": ("copies", "random_layouts"),
    "pack": ("copies", "pack"),
    "indexing": ("indexing", "run"),
    "compute": ("compute", "run"),
    "llama-kernels": ("llama", "kernels"),
    "llama-decoding": ("llama", "decoding"),
    "cpp": ("op_costs", "in_cpp"),
    "cyclic": ("transfers", "cyclic"),
    "weight-sync": ("weight_sync", "run"),
}
UNDER_MPIRUN = {
    "python": ("op_costs", "in_python"),
    "reshard": ("reshard", "run"),
    "fingerprint": ("op_costs", "fingerprints"),
    "llama-block": ("llama", "block"),
    **{part: ("transfers", part) for part in ("models", "transposes", "growth", "planning")},
}
UNDER_TORCHRUN = {
    f"{part}-torchrun": ("transfers", part) for part in ("models", "transposes", "growth") if torch
} | ({"files": ("files", "run")} if torch else {})
GROUPS = ON_ONE_RANK | UNDER_MPIRUN | UNDER_TORCHRUN
ON_A_GPU = ["read", "write", "random", "pack", "indexing"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/run.sh", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add(
        "--only",
        action="append",
        choices=[*GROUPS, "transfers"],
        help="run just this group, or all those on transfers; may be repeated",
    )
    add(
        "--peers",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time the transfers' peers",
    )
    add("--quick", action="store_true", help="use tiny sizes, whose figures mean nothing")
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="time torch.compile (on a GPU, and in compute)",
    )
    add("--layouts", type=int, default=16, help="how many random layouts (16)")
    add("--seed", type=int, default=1, help="for the data and the random layouts (1)")
    add("--thread-time", action="store_true", help="count CPU time in one-rank groups")
    add("--update-docs", action="store_true", help="put the results in docs/performance.md")
    add("--cpu-name", help="what the results call this CPU (by default, its model name)")
    add("--build", type=Path, required=True, help=argparse.SUPPRESS)
    add("--shared-folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    options.only = options.only or (ON_A_GPU if on_gpu else list(GROUPS))
    if "transfers" in options.only:
        options.only = [g for g in GROUPS if g in options.only or GROUPS[g][0] == "transfers"]
    if on_gpu and not set(options.only) <= set(ON_A_GPU):
        parser.error(f"the groups for a GPU are {', '.join(ON_A_GPU)}")
    if on_gpu and not (torch and torch.cuda.is_available()):
        parser.error("--device cuda needs a GPU, and PyTorch with CUDA")
    if options.layouts < 1 or options.seed < 0:
        parser.error("--layouts must be at least 1, and --seed at least 0")
    if options.update_docs and (options.quick or not torch or not options.peers):
        parser.error("--update-docs needs PyTorch, the peers and a run at full size")
    return options


def describe_machine(device: str, cpu_name: str | None) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{os.cpu_count()} cores of an {cpu_name or (models[0] if models else 'unknown CPU')}"
    peers = (
        f"NumPy {np.__version__} and {f'PyTorch {torch.__version__}' if torch else 'no PyTorch'}"
    )
    return f"{torch.cuda.get_device_name() if device == 'cuda' else cpu}, with {peers}"


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        compiles = (
            options.device == "cuda" and not options.quick
            if options.compile is None
            else options.compile
        )
        self.settings = Settings(
            options.device,
            options.quick,
            compiles,
            options.layouts,
            options.seed,
            options.thread_time,
            options.build / "bin",
            options.peers,
        )
        self.machine = describe_machine(options.device, options.cpu_name)
        self.folder = options.build / "results" / (options.device + "-quick" * options.quick)

    def measure(self, group: str, *pair: object) -> Table:
        module, function = GROUPS[group]
        settings = self.settings
        if group == "compute" and self.options.compile is None:
            settings = dataclasses.replace(settings, compile=not settings.quick)
        table: Table = getattr(importlib.import_module(module), function)(settings, *pair)
        return table

    def publish(self, group: str, table: Table) -> None:
        machine = self.machine + ", in CPU time" * self.settings.thread_time
        text = "\n".join(report.grid(rows) for rows in (table.rows, table.goals) if rows)
        text = text or "What this group needs is not installed.\n"
        print(f"## {group}\n\n{text}", flush=True)
        record = {"machine": machine, "seed": self.settings.seed, **dataclasses.asdict(table)}
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / f"{group}.json").write_text(json.dumps(record, indent=1) + "\n")
        (self.folder / f"{group}.md").write_text(text)
        if self.options.update_docs and table.rows:
            report.record(self.settings.device, group, machine, table.rows)
            report.update_page()

    def lead(self) -> int:
        print(f"Measuring on {self.machine}.\n", flush=True)
        for group in filter(self.options.only.__contains__, ON_ONE_RANK):
            self.publish(group, self.measure(group))
        python = [sys.executable, "-B", "-m"]
        # Run as a module, mpi4py ends the whole job when one rank raises.
        mpirun = [
            self.settings.programs / "stridemesh",
            "launch",
            "-n",
            "2",
            "--",
            *python,
            "mpi4py",
        ]
        torchrun = [*python, "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
        torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        # Without huge pages, DTensor spends most of its time in page faults.
        environment = os.environ | {"THP_MEM_ALLOC_ENABLE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        environment.setdefault("OMP_NUM_THREADS", "1")
        for groups, launch in [(UNDER_MPIRUN, mpirun), (UNDER_TORCHRUN, torchrun)]:
            if groups.keys() & self.options.only:
                with tempfile.TemporaryDirectory() as folder:
                    command = [*launch, *sys.argv, "--shared-folder", folder]
                    if subprocess.run(command, env=environment).returncode != 0:
                        return 1
        records = [json.loads((self.folder / f"{g}.json").read_text()) for g in self.options.only]
        verdicts = [goal["Verdict"] for record in records for goal in record["goals"]]
        met = f"{verdicts.count('met')} of {len(verdicts)} goals are met"
        outcome = "At these tiny sizes the goals mean nothing" if self.options.quick else met
        print(f"Every result is right. {outcome}. The files are in {self.folder}")
        return 0

    def join_pair(self) -> int:
        pair = importlib.import_module("pair").Pair(self.options.shared_folder)
        for group in filter(
            self.options.only.__contains__, UNDER_MPIRUN if pair.mpi else UNDER_TORCHRUN
        ):
            table = self.measure(group, pair)
            if pair.rank == 0:
                self.publish(group, table)
        pair.close()
        return 0


def main() -> int:
    run = Run(parse_arguments())
    set_threads(1)
    if torch:
        torch.set_num_threads(1)
    return run.join_pair() if run.options.shared_folder else run.lead()


if __name__ == "__main__":
    sys.exit(main())

"""The one timer, and the form that every group's results take."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

MIB = 1 << 20
BASELINE = "baseline"
OURS = "stridemesh"
PEERS = ("NumPy", "PyTorch", "torch.compile", "DTensor", "redistribute", "full_tensor", "JAX")
PEERS += ("DCP", "safetensors")

Work = Callable[[], object]
Row = dict[str, str | float]


class WrongResultError(Exception):
    pass


def check(is_right: object, case: str) -> None:
    if not is_right:
        raise WrongResultError(f"{case}: the result is wrong")


@dataclass(frozen=True)
class Settings:
    device: str
    quick: bool
    compile: bool
    layouts: int
    seed: int
    thread_time: bool
    programs: Path
    peers: bool = True

    def shrunk(self, size: int) -> int:
        """A size for this run. A quick one only shows that everything works."""
        return max(size // 32, 2) if self.quick else size


@dataclass
class Table:
    rows: list[Row] = field(default_factory=list)
    goals: list[Row] = field(default_factory=list)
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)

    def at_least(self, bound: float, goal: str, figure: float) -> None:
        self._add_goal(goal, f"at least {bound:g}", figure, figure >= bound)

    def at_most(self, bound: float, goal: str, figure: float) -> None:
        self._add_goal(goal, f"at most {bound:g}", figure, figure <= bound)

    def _add_goal(self, goal: str, bound: str, figure: float, met: bool) -> None:
        verdict = "met" if met else "missed"
        self.goals.append({"Goal": goal, "Bound": bound, "Measured": figure, "Verdict": verdict})


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Timer:
    """Times rivals in turn, so that a change in the machine's speed hits them alike."""

    samples: int
    calls: int = 1
    """Calls in a sample. On a GPU, a queue of them hides the cost of a launch."""
    before: Work = _nothing
    after: Work = _nothing
    agree: Callable[[float], float] = float
    """Turns this rank's time into one that all ranks have."""
    clock: Callable[[], float] = time.perf_counter

    def once(self, work: Work) -> float:
        self.before()
        start = self.clock()
        for _ in range(self.calls):
            work()
        self.after()
        return self.agree((self.clock() - start) / self.calls)

    def medians(self, rivals: Mapping[str, Work]) -> dict[str, float]:
        """Seconds a call, after a warm-up. A peer stops early once it has had its share of time."""
        share = 0.03 * self.samples / self.calls
        times: dict[str, list[float]] = {name: [] for name in rivals}
        for work in rivals.values():
            work()
        for sample in range(self.samples):
            for name, work in rivals.items():
                if name not in PEERS or sample < 2 or sum(times[name]) < share:
                    times[name].append(self.once(work))
        return {name: statistics.median(taken) for name, taken in times.items()}


def scores(seconds: Mapping[str, float]) -> dict[str, float]:
    return {name: seconds[BASELINE] / taken for name, taken in seconds.items() if name != BASELINE}

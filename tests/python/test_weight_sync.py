"""Publisher and Subscriber: from Python, and as processes that are killed at random moments.

STRIDEMESH_FAULTS sets the number of faults.
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import stridemesh as sm

import weight_sync_jobs
from jobs import COMMAND, MPI_RANKS, python, succeed
from namespaces import NETWORK, listening_addresses, needs_ucx, two_hosts

pytestmark = pytest.mark.skipif(MPI_RANKS > 0, reason="it starts its own jobs")
FAULTS = int(os.environ.get("STRIDEMESH_FAULTS", 4))


def alone() -> sm.Context:
    return sm.init(device="cpu", alone=True, timeout=30)


def test_targets_may_follow_the_listing_and_sources_may_be_replaced(tmp_path: Path) -> None:
    held: list[dict[str, Any]] = []

    def choose(listing: dict[str, sm.PublishedTensor]) -> dict[str, Any]:
        held.append({name: np.zeros(x.shape, str(x.dtype)) for name, x in listing.items()})
        return held[-1]

    a = np.arange(6.0).reshape(2, 3)
    with (
        sm.Publisher(alone(), {"a": a}, tmp_path / "t", quantize={"*": sm.float16}) as out,
        sm.Subscriber(alone(), tmp_path / "t", choose) as weights,
    ):
        assert (weights.version, out.version, out.wait_for_engines()) == (None, None, 1)
        assert repr(weights.published) == "{'a': PublishedTensor(shape=(2, 3), dtype=float16)}"
        out.publish()
        assert weights.pull() == 0 and (held[0]["a"] == a).all() and weights.bytes_received == 12
        out.publish(5, sources={"a": a + 1})
        assert weights.pull(5) == 5 and len(held) == 1 and (held[0]["a"] == a + 1).all()
        out.publish(sources={"a": a.T, "b": np.int8([7])})
        assert weights.pull() == 6 and (held[1]["a"] == a.T).all() and held[1]["b"] == 7
        other = np.zeros((3, 2))
        assert weights.pull(targets={"a": other}) == 6 and (other == a.T).all()
        assert weights.unread == ["b"] and weights.copies == 4
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("direct_copies", [True, False])
def test_many_tensors_of_all_sizes_fill_the_rings_and_sockets(direct_copies: bool) -> None:
    draw = np.random.default_rng(1)
    shapes = [(2048, 2048), *draw.integers(1, 200, (900, 2)) * 2]
    sources = {str(n): draw.integers(0, 256, shape, np.uint8) for n, shape in enumerate(shapes)}

    def engine(ctx: sm.Context) -> None:
        blocks, pairs = [], []
        for name, source in sources.items():
            dim = int(int(name) % 3 == 1)
            part = np.split(source, 2, dim)[ctx.rank]
            offset = [ctx.rank * part.shape[d] * (d == dim) for d in range(2)]
            pairs.append((np.zeros(part.shape, np.uint8), part))
            blocks.append(sm.Block(pairs[-1][0], name, source.shape, offset))
        weights = sm.Subscriber(ctx, out.ticket, blocks)
        for _ in range(2):
            weights.pull(targets=blocks)
            assert all(np.array_equal(*pair) for pair in pairs)
            assert (weights.socket_bytes == 0) == direct_copies
            for target, _ in pairs:
                target.fill(0)

    trainer = sm.init(device="cpu", alone=True, timeout=30, direct_copies=direct_copies)
    with sm.Publisher(trainer, sources) as out:
        out.publish()
        sm.run_threads(2, engine, device="cpu", timeout=30)


def test_errors_say_what_is_wrong_and_whether_the_weights_are_whole() -> None:
    def fail(_: object) -> None:
        raise KeyError("mine")

    out = sm.Publisher(alone(), {"a": np.ones(3)})
    with pytest.raises(KeyError, match="mine"):
        sm.Subscriber(alone(), out.ticket, fail)
    with pytest.raises(TypeError, match="live"):
        sm.Publisher(alone(), {}, live="yes")  # type: ignore[arg-type]
    with pytest.raises(ValueError, match="timeout must be 0 or more"):
        out.wait_for_engines(timeout=float("nan"))
    weights = sm.Subscriber(alone(), out.ticket, {"a": np.zeros(3)})
    with pytest.raises(sm.PullError, match="has published none; the weights are whole") as caught:
        weights.pull(timeout=0)
    assert caught.value.is_whole and isinstance(caught.value, sm.CommError)


def test_a_ticket_belongs_to_its_publisher_while_that_runs(tmp_path: Path) -> None:
    path, sources = tmp_path / "t", {"a": np.ones(3)}
    with sm.Publisher(alone(), sources, path) as first:
        with pytest.raises(ValueError, match="still running") as caught:
            sm.Publisher(alone(), sources, path)
        assert first.ticket[13:45] not in str(caught.value)
        assert path.read_text().strip() == first.ticket and first.wait_for_engines(timeout=0) == 0
    path.write_text(first.ticket)  # As a trainer that is killed leaves it.
    with sm.Publisher(alone(), sources, path) as second:
        path.unlink()
        with sm.Publisher(alone(), sources, path) as third:
            second.close()
            assert path.read_text().strip() == third.ticket


def test_a_damaged_ticket_is_refused_and_not_quoted(tmp_path: Path) -> None:
    tensors = {"a": np.ones(3)}
    path = tmp_path / f"{'0' * 32}@run" / "t"
    with sm.Publisher(alone(), tensors, path) as out, sm.Subscriber(alone(), path, tensors):
        bare = out.ticket.removeprefix("stridemesh://")
        for ticket in (bare, f" {out.ticket}", f"'{out.ticket}'", Path(out.ticket)):
            with pytest.raises(ValueError, match="a ticket reads stridemesh://") as caught:
                sm.Subscriber(alone(), ticket, tensors)
            assert bare[:32] not in str(caught.value)
        with pytest.raises(ValueError, match="a ticket reads"):
            sm.Publisher(alone(), tensors, bare)


def test_an_engine_that_misses_the_deadline_hears_of_the_trainer(tmp_path: Path) -> None:
    program = python(f"""
        import numpy as np

        weights = sm.Subscriber(sm.init(alone=True), "{tmp_path}/t", {{"a": np.zeros(3)}})
        print(weights.pull(1), flush=True)
        try:
            weights.pull(2, timeout=3)
        except sm.PullError as error:
            print(error)
        """)
    with (
        sm.Publisher(alone(), {"a": np.ones(3)}, tmp_path / "t", live=True, deadline=1) as out,
        subprocess.Popen(list(map(str, program)), stdout=subprocess.PIPE, text=True) as engine,
    ):
        try:
            assert out.wait_for_engines() == 1 and out.publish(1) == 0
            assert engine.stdout is not None and engine.stdout.readline() == "1\n"
            time.sleep(0.2)  # It has asked for the next version.
            engine.send_signal(signal.SIGSTOP)
            os.waitpid(engine.pid, os.WUNTRACED)
            assert out.publish(2) == 1
            engine.send_signal(signal.SIGCONT)
            out.close()  # On a busy host it may not have asked yet.
            message = engine.stdout.read()
        finally:
            engine.kill()
    assert "trainer" in message.split(";")[0] and "connection to the engine" not in message


def test_ctrl_c_ends_each_wait_and_an_idle_pair_sleeps() -> None:
    succeed(
        *python("""
        import os, signal, threading, time, numpy as np

        def interrupted(wait):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                wait()
            except KeyboardInterrupt:
                return True

        out = sm.Publisher(sm.init(alone=True), {"a": np.ones(3)}, live=True)
        weights = sm.Subscriber(sm.init(alone=True), out.ticket, {"a": np.zeros(3)})
        assert interrupted(out.publish)
        assert interrupted(weights.pull)
        assert interrupted(lambda: out.wait_for_engines(5))
        threading.Thread(target=lambda: (out.wait_for_engines(), out.publish(1))).start()
        assert weights.pull() == 1
        start = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - start < 0.05
        """),
        OMP_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
    )


def test_a_forked_child_neither_ends_the_trainer_nor_hides_its_end(tmp_path: Path) -> None:
    program = python(f"""
        import os, sys, numpy as np

        out = sm.Publisher(sm.init(alone=True), {{"a": np.ones(3)}}, "{tmp_path}/t")
        out.publish(1)
        out.wait_for_engines()
        if os.fork() == 0:
            del out
            os._exit(0)
        os.wait()
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        out.publish(2)
        out.wait_for_pulls()
        os._exit(0)
        """)
    with subprocess.Popen([str(word) for word in program], stdin=subprocess.PIPE) as trainer:
        weights = sm.Subscriber(alone(), tmp_path / "t", {"a": np.zeros(3)})
        assert weights.pull(2) == 2 and trainer.wait(30) == 0
        with pytest.raises(sm.PullError, match="Connection refused"):
            weights.pull(timeout=0.1)


@pytest.mark.parametrize("live", [False, True])
def test_a_thousand_versions_and_many_engines_leave_nothing_behind(live: bool) -> None:
    def usage() -> tuple[int, int]:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/fd"))

    source, target = np.zeros(1 << 13, np.int64), np.zeros(1 << 13, np.int64)
    out = sm.Publisher(alone(), {"a": source}, live=live)
    weights = sm.Subscriber(alone(), out.ticket, {"a": target})

    def train() -> None:
        for version in range(1000):
            source[:] = version
            out.publish(version, sources={"a": source.copy()})
            out.wait_for_pulls()

    trainer = threading.Thread(target=train)
    trainer.start()
    for version in range(1000):
        if version == 200:
            before = usage()
        assert weights.pull(version) == version and (target == version).all()
        if version % 50 == 1:
            sm.Subscriber(alone(), out.ticket, {"a": target}).close()
    trainer.join()
    after = usage()
    assert after[0] - before[0] < 4 << 20 and after[1] <= before[1], (before, after)


class Job:
    """A job of weight_sync_jobs.py, which can be killed and started again."""

    def __init__(
        self,
        log: Path,
        role: str,
        options: dict[str, Any],
        prefix: Sequence[object] = (),
        threads: int = 2,
    ) -> None:
        self.log = log
        program = [sys.executable, "-B", weight_sync_jobs.__file__, role, log.parent / "ticket"]
        self.words = [str(word) for word in (*prefix, *program, log, threads, json.dumps(options))]
        self.log.touch()
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self.words, stdin=subprocess.DEVNULL)

    def kill(self, how: signal.Signals = signal.SIGKILL) -> None:
        assert self.process.poll() is None, "it has failed by itself"
        self.process.send_signal(how)
        self.process.wait()

    def lines(self, start: str) -> list[str]:
        return [line for line in self.log.read_text().splitlines() if line.startswith(start)]

    def goes_on(self, start: str = "pulled", count: int = 3) -> None:
        goal, deadline = len(self.lines(start)) + count, time.monotonic() + 30
        while len(self.lines(start)) < goal:
            assert self.process.poll() is None and time.monotonic() < deadline, self.lines("")[-5:]
            time.sleep(0.01)


@contextlib.contextmanager
def ended(job: Job, how: signal.Signals = signal.SIGKILL) -> Iterator[Job]:
    try:
        yield job
    finally:
        job.kill(how)


def inflict_faults(trainer: Job, victim: Job, steady: Job, seed: int) -> None:
    draw = random.Random(seed)
    for fault in range(FAULTS):
        victim.goes_on()
        time.sleep(draw.uniform(0, 0.02))
        if fault % 4 == 0:
            victim.kill()
            victim.start()
        elif fault % 4 == 1:
            victim.process.send_signal(signal.SIGSTOP)
            steady.goes_on(count=10)
            victim.process.send_signal(signal.SIGCONT)
        elif fault % 4 == 2:
            trainer.kill()
            steady.goes_on("failed", 1)
            trainer.start()
        else:
            victim.kill()
            victim.start()
            time.sleep(draw.uniform(0.05, 0.3))  # Perhaps while it connects.
            victim.kill()
            victim.start()
        steady.goes_on()


@pytest.mark.parametrize("options", [{}, {"live": True, "deadline": 0.5, "checksums": True}])
def test_jobs_outlive_each_other(tmp_path: Path, options: dict[str, Any]) -> None:
    with (
        ended(Job(tmp_path / "steady", "engine", {})) as steady,
        ended(Job(tmp_path / "victim", "engine", {})) as victim,
        ended(Job(tmp_path / "trainer", "trainer", options)) as trainer,
    ):
        inflict_faults(trainer, victim, steady, len(options))


def test_two_launches_copy_directly(tmp_path: Path) -> None:
    launch = [COMMAND, "launch", "-n", 2, "--"]
    with (
        ended(Job(tmp_path / "trainer", "trainer", {}, launch, 0), signal.SIGTERM),
        ended(Job(tmp_path / "engine", "engine", {}, launch, 0), signal.SIGTERM) as engine,
    ):
        engine.goes_on()
        assert engine.lines("pulled")[0].split()[2] == "0"


def cable_bytes(host: Sequence[str]) -> int:
    return int(succeed(*host, "cat", "/sys/class/net/cable/statistics/rx_bytes"))


@pytest.mark.parametrize("ucx", [False, True])
def test_bytes_cross_to_a_host_once(tmp_path: Path, ucx: bool) -> None:
    if ucx:
        needs_ucx()
    with (
        two_hosts() as (near, far),
        ended(Job(tmp_path / "trainer", "trainer", {"address": "cable", "ucx": ucx}, near)) as out,
        ended(Job(tmp_path / "engine", "engine", {"ucx": ucx}, far)) as engine,
    ):
        engine.goes_on(count=20)
        assert f"@{NETWORK}.1:" in (tmp_path / "ticket").read_text()
        # Without UCX, only the trainer's two ranks listen.
        ports = [len(listening_addresses(job.process.pid)) for job in (out, engine)]
        assert (ports == [2, 0]) != ucx, ports
        engine.process.send_signal(signal.SIGSTOP)
        pulls = cable_bytes(far) / (2 * 8 * weight_sync_jobs.SIDE**2)
        assert 0.99 < pulls / len(engine.lines("pulled")) < 1.3


def test_jobs_on_two_hosts_outlive_each_other(tmp_path: Path) -> None:
    options = {"address": f"{NETWORK}.1", "deltas": True, "checksums": True}
    with (
        two_hosts() as (near, far),
        ended(Job(tmp_path / "steady", "engine", {}, far)) as steady,
        ended(Job(tmp_path / "victim", "engine", {}, far)) as victim,
        ended(Job(tmp_path / "trainer", "trainer", options, near)) as trainer,
    ):
        inflict_faults(trainer, victim, steady, 7)

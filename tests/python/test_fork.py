"""A forked child, such as a DataLoader's worker, computes and exits with no harm to its parent."""

import json
import textwrap
from pathlib import Path

from jobs import outputs_of, python, succeed

# The child leaves through the whole of Python's exit, with its destructors and exit handlers.
IN_CHILD = """
import os, signal, sys, threading, warnings
import numpy as np
warnings.simplefilter("ignore", DeprecationWarning)

def in_child(work, leave=sys.exit):
    sys.stdout.flush()
    child = os.fork()
    if child == 0:
        signal.alarm(120)
        work()
        leave(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def forking(source: str) -> list[object]:
    return python(IN_CHILD + textwrap.dedent(source))


def test_large_ops_work_after_the_parent_has_used_its_threads() -> None:
    source = """
        x = sm.ones((1024, 1024))

        def work(ctx=None):
            assert (x + x).T.contiguous().sum().item() == 2 << 20
            assert (x[:256] @ x)[5, 7].item() == 1024
            assert x[np.arange(1024)[::-1].copy()].sum().item() == 1 << 20

        work()
        in_child(lambda: (work(), sm.run_threads(2, work), in_child(work)))
        work()
    """
    succeed(*forking(source), OMP_NUM_THREADS="4", OMP_WAIT_POLICY="passive")


def test_a_fork_during_the_first_ops_of_another_thread() -> None:
    source = """
        def work():
            x = sm.ones((64, 64))
            assert sm.layer_norm(x @ x + 1, (64,)).sum().item() == 0

        first = threading.Thread(target=work)
        first.start()
        children = []
        while first.is_alive() and len(children) < 20:
            children.append(os.fork())
            if children[-1] == 0:
                signal.alarm(20)
                work()
                os._exit(0)
        assert all(os.waitpid(child, 0)[1] == 0 for child in children)
    """
    succeed(*forking(source), OMP_NUM_THREADS="1")


def test_a_fork_while_another_thread_opens_the_trace(tmp_path: Path) -> None:
    source = """
        import fcntl, struct, subprocess, time

        # Another process keeps the file locked for a while, and so the thread in its first op.
        with open(os.environ["STRIDEMESH_TRACE"], "w") as file:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqq", fcntl.F_WRLCK, 0, 0, 1, 0))
            holder = subprocess.Popen(["sleep", "0.5"], pass_fds=[file.fileno()])
        x = sm.from_dlpack(np.ones(2))
        first = threading.Thread(target=x.exp)
        first.start()
        time.sleep(0.1)
        in_child(x.neg)
        first.join()
        holder.wait()
    """
    succeed(*forking(source), STRIDEMESH_TRACE=str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert "exp" in [event.get("name") for event in events]


def test_a_lone_context_goes_on_in_the_child() -> None:
    source = """
        x = sm.distribute(np.arange(4), sm.ProcessMesh(sm.init(device="cpu"), 1), "S0")

        def work():
            print(x.reshard_async("R").wait().tolist())

        work()
        in_child(work)
    """
    assert succeed(*forking(source)) == "[0, 1, 2, 3]\n" * 2


def test_the_child_of_a_rank_reads_its_shard_but_cannot_speak_for_it() -> None:
    source = """
        ctx = sm.init(device="cpu")
        x = sm.distribute(np.arange(4), sm.ProcessMesh(ctx, 2), "S0")
        x.reshard_async("R").wait()

        def work():
            print((x + 1).local().tolist(), sm.init(device="cpu").world_size)
            for op in [x.tolist, ctx.barrier, lambda: x.reshard_async("R").wait()]:
                try:
                    op()
                except sm.CommError as error:
                    print("forked child" in str(error))

        in_child(work)
        print(x.tolist())
    """
    rest = " 1\nTrue\nTrue\nTrue\n[0, 1, 2, 3]\n"
    assert outputs_of(2, *forking(source)) == ["[1, 2]" + rest, "[3, 4]" + rest]


def test_a_move_in_flight_stays_with_the_parent() -> None:
    source = """
        forked = threading.Event()

        def body(ctx):
            x = sm.distribute(np.arange(4), sm.ProcessMesh(ctx, 2), "S0")
            if ctx.rank == 1:
                forked.wait()
            handle = x.reshard_async("R")

            def work():
                try:
                    handle.wait()
                except sm.CommError as error:
                    print("forked child" in str(error), flush=True)

            if ctx.rank == 0:
                in_child(work, os._exit)
                forked.set()
            return handle.wait().tolist()

        print(sm.run_threads(2, body))
    """
    assert succeed(*forking(source)) == "True\n[[0, 1, 2, 3], [0, 1, 2, 3]]\n"

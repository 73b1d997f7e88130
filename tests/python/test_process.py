"""The module inside a process: threads, signals, the exit, mpirun and mpi4py."""

import sys
import threading
from pathlib import Path

import pytest
import stridemesh as sm

from jobs import SOURCE_DIR, call, outputs_of, python, succeed


def test_run_threads_raises_the_first_error_and_frees_the_waiting_ranks() -> None:
    seen = []

    def body(ctx: sm.Context) -> None:
        if ctx.rank == 1:
            raise KeyError("mine")
        with pytest.raises(sm.CommError, match="rank 1"):
            ctx.barrier()
        seen.append(ctx.rank)

    with pytest.raises(KeyError, match="mine"):
        sm.run_threads(3, body)
    assert sorted(seen) == [0, 2] and issubclass(sm.CommError, RuntimeError)


def test_the_import_leaves_out_what_only_custom_ops_need() -> None:
    source = """
import sys
heavy = {"numpy", "inspect"} - sys.modules.keys()
import stridemesh as sm
assert "numpy" in heavy and not heavy & sys.modules.keys()
assert "custom_op" in dir(sm) and not hasattr(sm, "custom")
assert isinstance(sm.custom_op("i->i")(lambda x: x), sm.CustomOp)
"""
    succeed(sys.executable, "-c", source)


def test_options_reach_the_context() -> None:
    (ctx,) = sm.run_threads(1, lambda ctx: ctx, timeout=2.5, staging_bytes=4096, fingerprints=False)
    assert (ctx.timeout, ctx.staging_bytes, ctx.fingerprints) == (2.5, 4096, False)
    assert repr(sm.init(device="cpu")) == "Context(rank 0 of 1, cpu, threads)"
    with pytest.raises(ValueError, match="'auto' or 'cpu' or 'cuda' or 'cuda:N', not 'tpu'"):
        sm.init(device="tpu")
    with pytest.raises(sm.DeviceError, match="needs a GPU|no device cuda:99"):
        sm.init(device="cuda:99")


def test_other_threads_run_while_an_op_computes() -> None:
    # With no switch on a timer, the helper gets the GIL only if an op lets go of it.
    x, gate, ran = sm.ones(1 << 20), threading.Lock(), threading.Event()
    gate.acquire()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    helper = threading.Thread(target=lambda: gate.acquire() and ran.set())
    try:
        helper.start()
        gate.release()
        assert any(x.add_(1) is x and ran.is_set() for _ in range(100_000))
    finally:
        sys.setswitchinterval(interval)
        helper.join()


def test_ctrl_c_ends_run_threads() -> None:
    source = """
        import os, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def body(ctx):
            if ctx.rank == 0:
                ctx.barrier()
            os.kill(os.getpid(), signal.SIGINT)
            while True:
                pass

        try:
            sm.run_threads(2, body)
        except KeyboardInterrupt:
            print(sm.run_threads(2, lambda ctx: ctx.rank))
    """
    assert succeed(*python(source)) == "[0, 1]\n"


def test_ctrl_c_ends_a_long_kernel() -> None:
    """Each would take a minute or more. The inputs repeat their elements, to save memory."""
    source = """
        import os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def product(dtype):
            lines = sm.ones((64, 1 << 14), dtype=dtype).expand(1 << 16, -1, -1)
            return lambda: lines @ lines.transpose(1, 2)

        long = sm.ones((1, 1 << 19, 8))
        many = sm.ones(1 << 20).expand(1 << 20, -1)
        kernels = [
            product("float32"),
            product("int32"),
            lambda: sm.scaled_dot_product_attention(long, long, long),
            many.sum,
            lambda: sm.run_threads(2, lambda ctx: many.argmax(1)),
        ]
        for kernel in kernels:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            start = time.process_time()
            try:
                kernel()
            except KeyboardInterrupt:
                print(time.process_time() - start)
        assert long.sum().item() == long.numel()
    """
    seconds = succeed(*python(source), OMP_NUM_THREADS="2").split()
    assert len(seconds) == 5
    assert max(map(float, seconds)) < 4  # Of CPU time on two threads, which a busy machine keeps.


def test_ctrl_c_ends_a_wait_under_mpirun(tmp_path: Path) -> None:
    source = """
        import os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ctx = sm.init()
        if ctx.rank == 0:
            try:
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                ctx.barrier()
            except KeyboardInterrupt:
                open("interrupted", "w").close()
        while not os.path.exists("interrupted"):
            time.sleep(0.01)
    """
    call(*python(source, ranks=2), cwd=tmp_path)
    assert (tmp_path / "interrupted").exists()


def test_nothing_is_left_at_exit() -> None:
    source = """
        import numpy as np

        def body(ctx):
            x = sm.from_local(np.ones(3), sm.ProcessMesh(ctx, 2), "S0")
            return x, x.numpy(), x.reshard_async("R"), sm.no_communication(ctx)

        kept = sm.run_threads(2, body)
    """
    finished = call(*python(source), STRIDEMESH_LEAK_WARNINGS="1")
    assert (finished.returncode, finished.stderr) == (0, "")


def test_daemon_threads_at_work_do_not_abort_the_exit() -> None:
    source = """
        import threading, time
        import numpy as np
        started = threading.Barrier(4)

        def work(ctx=None):
            x = sm.zeros(99, sm.ProcessMesh(ctx, 2), "S0") if ctx else sm.from_dlpack(np.ones(99))
            started.wait()
            while True:
                x += x[::-1]

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        sm.slow = Slow()
        threading.Thread(target=work, daemon=True).start()
        threading.Thread(target=sm.run_threads, args=(2, work), daemon=True).start()
        started.wait()
    """
    finished = call(*python(source))
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.parametrize("first", ["from mpi4py import MPI", "sm.init()"])
def test_it_lives_beside_mpi4py(first: str) -> None:
    source = f"""
        {first}
        from mpi4py import MPI
        world = sm.init()
        assert (world.rank, world.world_size) == (MPI.COMM_WORLD.rank, 3)
        part = MPI.COMM_WORLD.Split(world.rank % 2)
        ctx = sm.init(comm=part) if world.rank % 2 else sm.init(mpi_comm=part, comm="mpi")
        expected = part.allgather(world.rank)
        part.Free()
        x = sm.from_local([world.rank], sm.ProcessMesh(ctx, ctx.world_size), "S0")
        assert x.tolist() == expected
        try:
            sm.init(comm=part)
        except ValueError as error:
            print(MPI.COMM_WORLD.allreduce(1))
    """
    assert outputs_of(3, *python(source)) == ["3\n"] * 3


def test_the_children_of_a_rank_are_alone() -> None:
    source = """
        import os, subprocess, sys
        print(sm.init(alone=True).world_size)
        ctx = sm.init()
        child = [sys.executable, "-c", "import stridemesh as sm; print(sm.init().world_size)"]
        for environment in [None, dict(os.environ)]:
            subprocess.run(child, env=environment, check=True)
        ctx.barrier()
        print(sm.init().world_size)
    """
    assert outputs_of(2, *python(source), PYTHONUNBUFFERED="1") == ["1\n1\n1\n2\n"] * 2


def test_one_ranks_exception_ends_the_job() -> None:
    finished = call(*python("ctx = sm.init()\n1 / ctx.rank\nctx.barrier()", ranks=2))
    assert finished.returncode != 0 and "ZeroDivisionError" in finished.stderr


def test_the_properties_hold_under_mpirun() -> None:
    files = [
        Path(__file__).with_name(f"test_{name}.py") for name in ("views", "indexing", "compute")
    ]
    pytest_run = [sys.executable, "-B", "-m", "pytest", "--quiet", "--exitfirst", *files]
    pytest_run.append(f"{Path(__file__).with_name('test_transfers.py')}::test_random_sides")
    outputs = outputs_of(3, *pytest_run, STRIDEMESH_EXAMPLES="12")
    assert [" passed" in output for output in outputs] == [True] * 3


def test_the_tour() -> None:
    output = succeed(sys.executable, SOURCE_DIR / "examples/numpy_tour.py")
    assert "dim 1 over dp" in output

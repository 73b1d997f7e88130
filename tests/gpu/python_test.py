"""The Python module on the emulator. Its library exports the emulated CUDA runtime, so these tests
can play another library that has streams and memory of its own."""

import ctypes
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import stridemesh as sm
from stridemesh import _core

cuda = ctypes.CDLL(_core.__file__)
libc = ctypes.CDLL(None)
Address = ctypes.c_void_p
POISON = 0xCD


class Stream:
    def __init__(self):
        self.handle = Address()
        assert cuda.cudaStreamCreateWithFlags(ctypes.byref(self.handle), 1) == 0
        self.address = self.handle.value
        self.gate = ctypes.create_string_buffer(64)
        libc.sem_init(self.gate, 0, 0)

    def hold(self):
        cuda.cudaLaunchHostFunc(self.handle, libc.sem_wait, self.gate)

    def release(self):
        libc.sem_post(self.gate)
        cuda.cudaStreamSynchronize(self.handle)


def take_capsule(capsule):
    """The address of the data, and the deleter, as a consumer gets them."""
    pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_of.restype = Address
    managed = pointer_of(ctypes.py_object(capsule), b"dltensor_versioned")
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), b"used_dltensor_versioned")
    _version, _context, deleter, _flags, data = (Address * 5).from_address(managed)
    return data, lambda: ctypes.CFUNCTYPE(None, Address)(deleter)(managed)


def run_job(launcher, source):
    command = [*launcher, sys.executable, "-c", textwrap.dedent(source)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr


@pytest.mark.parametrize("last_to_let_go", ["consumer", "producer"])
def test_an_export_outlives_the_work_on_the_consumers_stream(last_to_let_go):
    consumer = Stream()
    copy = sm.zeros(100, dtype=sm.uint8, device="cuda")
    target, drop_target = take_capsule(copy.__dlpack__(stream=-1, max_version=(1, 0)))
    x = sm.full(100, 7, dtype=sm.uint8, device="cuda")
    source, drop = take_capsule(x.__dlpack__(stream=consumer.address, max_version=(1, 0)))
    consumer.hold()
    cuda.cudaMemcpyAsync(Address(target), Address(source), ctypes.c_size_t(100), 3, consumer.handle)
    if last_to_let_go == "producer":
        drop()
    del x
    if last_to_let_go == "consumer":
        drop()
    sm.synchronize("cuda")
    consumer.release()
    assert copy.tolist() == [7] * 100
    drop_target()


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float64", 1e-12), ("float32", 1e-5), ("float16", 4e-3), ("bfloat16", 3e-2)],
)
@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (259, 40)])
def test_attention_gives_the_cpus_results(dtype, tolerance, queries, keys):
    shapes = [(2, 2, queries, 3), (2, 1, keys, 3), (2, 1, keys, 2), (2, 2, queries, 2)]
    *inputs, dout = (sm.randn(shape, seed=seed).to(dtype) for seed, shape in enumerate(shapes))
    bias = sm.randn((2, 1, keys, queries), seed=9).transpose(2, 3)

    def results(device, mask, **options):
        leaves = [x.to(device).clone().requires_grad_() for x in inputs]
        out = sm.scaled_dot_product_attention(*leaves, mask.to(device), **options)
        out.backward(dout.to(device))
        return [
            x.to("cpu").to("float64").numpy() for x in (out.detach(), *(x.grad for x in leaves))
        ]

    for mask, options in [
        (bias, {}),
        (bias > 0, {"is_causal": True, "query_offset": keys // 2}),
        (bias[..., :1] > 0, {}),
    ]:
        for found, expected in zip(
            *(results(d, mask, **options) for d in ("cuda", "cpu")), strict=True
        ):
            np.testing.assert_allclose(
                found, expected, atol=tolerance * np.abs(expected).max(), equal_nan=False
            )


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float64", 1e-14), ("float32", 1e-6), ("float16", 2e-3), ("bfloat16", 1e-2)],
)
def test_math_and_sorts_give_the_cpus_results(dtype, tolerance):
    x = (sm.randn((35, 37), seed=1) * 2).to(dtype)
    x[0, :5] = [0.0, -0.0, np.inf, np.nan, 2.5]
    unary = """sin cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc expm1 log1p log2
        log10 floor ceil trunc round"""

    def results(x):
        yield from (getattr(sm, name)(x.T[::-1]) for name in unary.split())
        for binary in (sm.atan2, sm.hypot, sm.copysign):
            yield from (binary(x, x[3]), binary(x, -2), binary(0.5, x))
        yield from (*x[:2].sort(), *x[:9, :2].topk(4, 0), x.clone().sin_())

    for found, expected in zip(results(x.to("cuda")), results(x), strict=True):
        assert found.dtype == expected.dtype
        values = (y.to("cpu").to("float64").numpy() for y in (found, expected))
        np.testing.assert_allclose(*values, rtol=tolerance)


def test_use_stream_leaves_other_streams_free():
    stream = Stream()
    x = sm.empty(4, dtype=sm.uint8, device="cuda")
    sm.synchronize("cuda")
    stream.hold()
    with sm.use_stream("cuda", stream.address):
        x.fill_(3)
    assert x.tolist() == [POISON] * 4
    stream.release()
    assert x.tolist() == [3] * 4


def test_ops_take_pytorchs_memory_and_current_stream():
    stream = Stream()
    live = {}

    def allocate(size, index, on_stream):
        block = Address()
        if cuda.cudaMalloc(ctypes.byref(block), ctypes.c_size_t(size)) != 0:
            raise MemoryError("its cache is full")
        live[block.value] = (size, index, on_stream)
        return block.value

    def free(address):
        del live[address]
        cuda.cudaFree(Address(address))

    _core._bridge.set_cuda_allocator(allocate, free)
    _core._bridge.follow_cuda_stream(0, lambda index: stream.address)
    try:
        stream.hold()
        x = sm.full(64, 5, dtype=sm.uint8, device="cuda")
        assert list(live.values()) == [(64, 0, stream.address)]
        with sm.use_stream("cuda", 0):
            assert x.tolist() == [POISON] * 64
        stream.release()
        assert (x + 1).tolist() == [6] * 64
        with pytest.raises(sm.DeviceError, match="its cache is full"):
            sm.empty(1 << 40, dtype=sm.uint8, device="cuda")
        del x
        sm.release_cached_memory("cuda")
        assert not live
    finally:
        _core._bridge.set_cuda_allocator(None, None)
        _core._bridge.follow_cuda_stream(0, None)


def test_host_arrays_follow_the_other_operands_to_their_gpu():
    a = np.arange(12.0).reshape(3, 4)
    x = sm.from_dlpack(a).to("cuda:1")
    y = (x[::-1] + a) @ a.T
    assert y.device == x.device
    np.testing.assert_array_equal(y.numpy(), (a[::-1] + a) @ a.T)


def test_a_job_over_nccl_which_ctrl_c_can_end():
    run_job(
        [os.environ["STRIDEMESH_COMMAND"], "launch", "-n", "2", "--"],
        """
        import os, signal, threading
        import numpy as np, pytest, stridemesh as sm
        from mpi4py import MPI

        os.environ["STRIDEMESH_FINGERPRINTS"] = "0"
        ctx = sm.init()
        assert (ctx.comm_name, str(ctx.device)) == ("nccl", f"cuda:{ctx.rank}")
        a = np.arange(48.0).reshape(8, 6)
        x = sm.distribute(a, sm.ProcessMesh(ctx, (2,)), "S0")
        np.testing.assert_array_equal(x[::-1, 1::2].T.reshard("S0").numpy(), a[::-1, 1::2].T)
        np.testing.assert_array_equal((x.T @ x).numpy(), a.T @ a)
        assert ctx.stats().bytes_sent > 0

        if ctx.rank == 0:
            whole = x.gather()
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
                whole.numpy()
        MPI.COMM_WORLD.Barrier()
        if ctx.rank == 1:
            with pytest.raises(sm.CommError, match="rank 0 was interrupted"):
                x.numpy()
        """,
    )


def test_the_pytorch_bridge_runs_nccl_on_a_shared_gpu(tmp_path, monkeypatch):
    if os.getenv("STRIDEMESH_TORCH") != "ON":
        pytest.importorskip("torch")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run_job(
        [os.environ["STRIDEMESH_COMMAND"], "launch", "-n", "2", "--"],
        f"""
        import numpy as np, torch.distributed as dist
        import stridemesh as sm, stridemesh.torch as smt
        from mpi4py import MPI

        rank = MPI.COMM_WORLD.rank
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
        ctx = smt.context(comm="nccl")
        assert (ctx.comm_name, str(ctx.device)) == ("nccl", "cuda:0")
        a = np.arange(48.0).reshape(8, 6)
        x = sm.distribute(a, sm.ProcessMesh(ctx, (2,)), "S0")
        np.testing.assert_array_equal(x.reshard_async("S1").wait().numpy(), a)
        assert ctx.stats().bytes_sent > 0
        dist.destroy_process_group()
        """,
    )

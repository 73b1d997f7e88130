"""Checksums, saves in the background, series of checkpoints, scales, and the limits of loads."""

import json
import re
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import stridemesh as sm
from hypothesis import given
from hypothesis import strategies as st

import layouts
from jobs import MPI_RANKS, SOURCE_DIR, call, on_ranks, python

pytestmark = pytest.mark.skipif(MPI_RANKS > 0, reason="each process has a tmp_path of its own")


def header_of(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:start]), start


def write_raw(path, entries, **more):
    header, data = dict(more), b""
    for name, dtype, shape, raw in entries:
        offsets = [len(data), len(data) + len(raw)]
        header[name], data = {"dtype": dtype, "shape": shape, "data_offsets": offsets}, data + raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def documented_checksum(dtype, data):
    """The program in docs/files.md."""
    (source,) = re.findall(
        r"```python\n(def checksum.*?)```", (SOURCE_DIR / "docs/files.md").read_text(), re.DOTALL
    )
    names = {"np": np}
    exec(source, names)
    return f"{(names['checksum'](data) + names['checksum'](dtype.encode())) % 2**64:016x}"


@given(st.data())
def test_a_changed_bit_is_noticed_in_any_layout(data):
    world = data.draw(layouts.worlds)
    dtype = data.draw(st.sampled_from(["int8", "float16", "int32", "float64"]))
    shape = data.draw(layouts.shapes() | st.sampled_from([(67, 131), (9000,)]))
    array = data.draw(layouts.arrays(shape, dtype))
    source, target = (
        data.draw(
            layouts.sharded(data.draw(layouts.meshes(world)), values, cyclic=array.size < 999)
        )
        for values in (array, 0 * array)
    )
    in_background, staging = data.draw(st.booleans()), data.draw(st.sampled_from([4096, 1 << 26]))

    def save_and_load(ctx):
        x, y = source.on(ctx), target.on(ctx)
        sm.save_async(path, {"x": x}).wait() if in_background else sm.save(path, {"x": x})
        sm.load_into(path, {"x": y})
        layouts.check(y, array)

    def load_damaged(ctx):
        with pytest.raises(OSError, match="corrupt: tensor 'x' does not match its checksum"):
            sm.load_into(path, {"x": target.on(ctx)})
        sm.load_into(path, {"x": target.on(ctx)}, verify=False)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "x.safetensors"
        sm.run_threads(world, save_and_load, staging_bytes=staging)
        stored = safetensors.numpy.load_file(path)["x"]
        np.testing.assert_array_equal(stored, array)
        header, start = header_of(path)
        expected = documented_checksum(header["x"]["dtype"], stored.tobytes())
        assert header["x"]["stridemesh.checksum"] == expected
        if array.size > 0:
            damaged = bytearray(path.read_bytes())
            damaged[data.draw(st.integers(start, len(damaged) - 1))] ^= 1 << data.draw(
                st.integers(0, 7)
            )
            path.write_bytes(damaged)
            sm.run_threads(world, load_damaged)
            with pytest.raises(OSError, match="corrupt"):
                sm.load(path)


def test_a_changed_header_is_noticed_and_a_rewritten_file_is_not_blamed(tmp_path):
    path = tmp_path / "x.safetensors"

    def save(ctx):
        x = sm.ones((3,), sm.ProcessMesh(ctx, 2), "S0", "int32")
        sm.save(path, {"x": x, "rng": sm.PerRank(np.array([ctx.rank]))}, {"step": "1"})

    on_ranks(2, save)
    sound = path.read_bytes()
    for old, new in [(b'"I32"', b'"F32"'), (b'@ranks":"2"', b'@ranks":"3"')]:
        path.write_bytes(sound.replace(old, new))
        with pytest.raises(OSError, match="corrupt"):
            sm.load(path)
    path.write_bytes(sound)
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    safetensors.numpy.save_file({"x": np.zeros(3)}, path, metadata)
    assert sm.load(path)["x"].numpy().tolist() == [0, 0, 0]
    assert sm.inspect(path)["metadata"] == {"step": "1"}


def test_per_rank_entries_need_as_many_ranks(tmp_path):
    def state_of(ctx, value):
        weight = sm.full((5,), value, sm.ProcessMesh(ctx, ctx.world_size), "S0")
        return {"w": weight, "rng": sm.PerRank(np.full(2, value * (ctx.rank + 1)))}

    def load(ctx):
        state = state_of(ctx, 0)
        if ctx.world_size != 3:
            with pytest.raises(ValueError, match=r"'rng' is PerRank, .* for 3 ranks, not 2"):
                sm.load_into(tmp_path, state)
        missing, _ = sm.load_into(tmp_path, state, skip_per_rank=True)
        assert state["w"].numpy().tolist() == [7] * 5
        expected = ([], 7 * (ctx.rank + 1)) if ctx.world_size == 3 else (["rng"], 0)
        assert (missing, state["rng"].value[0]) == expected
        with pytest.raises(ValueError, match="no tensor 'rng'; it was saved as PerRank"):
            sm.load_into(tmp_path, {**state, "rng": np.zeros(2)})

    on_ranks(3, lambda ctx: sm.save(tmp_path, state_of(ctx, 7)))
    on_ranks(3, load)
    on_ranks(2, load)


BACKGROUND = """
    import os, resource, signal, sys
    def body(ctx):
        x = sm.ones((1 << 22,), sm.ProcessMesh(ctx, 2), "S0")
        return ctx, x, sm.save_async(sys.argv[1], {"x": x})
    kept = sm.run_threads(2, body)
"""


@pytest.mark.parametrize("ending", ["", "    del kept", "    os.fork() or sys.exit()"])
def test_exit_waits_for_a_save_that_nobody_waits_for(tmp_path, ending):
    finished = call(*python(BACKGROUND + ending), tmp_path / "new/")
    assert finished.returncode == 0, finished.stderr
    assert safetensors.numpy.load_file(tmp_path / "new")["x"].sum() == 1 << 22
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


def test_a_failure_that_nobody_hears_fails_the_program(tmp_path):
    (tmp_path / "model.safetensors.index.json").mkdir()
    program = BACKGROUND.replace('{"x": x}', '{"x": x, "y": -x}, max_file_bytes=1')
    finished = call(*python(program), tmp_path)
    assert finished.returncode == 1
    assert "a save in the background has failed: [save_async]" in finished.stderr


@pytest.mark.parametrize(
    "save", [sm.save, lambda path, state: safetensors.numpy.save_file(state, path)]
)
def test_tied_targets_take_only_equal_values(tmp_path, save):
    path, values = tmp_path / "x.safetensors", np.arange(15.0).reshape(5, 3)
    save(path, {"a": values, "same": values.astype("f4"), "other": values + (values == 14)})

    def check(x):
        with pytest.raises(ValueError, match="different values for 'a' and 'other'"):
            sm.load_into(path, {"a": x, "other": x})
        layouts.check(x, 0 * values)
        sm.load_into(path, {"a": x, "same": x})
        layouts.check(x, values)
        with pytest.raises(ValueError, match="it has 'a', so the prefixes may differ"):
            sm.load_into(path, {"model.a": x})

    check(sm.zeros((5, 3), dtype="torch.Float64"))
    on_ranks(3, lambda ctx: check(sm.zeros((5, 3), sm.ProcessMesh(ctx, 3), "S1", "F64")))


def test_weights_alone_do_not_outrank_a_state(tmp_path, capfd):
    def save(ctx):
        x = sm.ones((2,), sm.ProcessMesh(ctx, 1))
        for step in (1, 2):
            sm.save(f"{tmp_path}/step-{step}/", {"x": x, "rng": sm.PerRank(np.zeros(1))})
        sm.save(f"{tmp_path}/best/", {"x": x})

    on_ranks(1, save)
    (tmp_path / "step-2/model.safetensors").write_bytes(b"")
    assert sm.latest_checkpoint(tmp_path) == str(tmp_path / "step-1")
    assert "step-2, which is damaged" in capfd.readouterr().err
    with pytest.raises(OSError, match=r"latest_checkpoint\(\) finds"):
        sm.load(tmp_path)


def test_a_failure_in_the_background_reaches_every_rank_once(tmp_path):
    # The turn to change this folder cannot be taken, which shows only at the commit.
    (tmp_path / "model.safetensors.index.json").mkdir()

    def body(ctx):
        state = {name: sm.ones((4,), sm.ProcessMesh(ctx, 3), "S0") for name in "ab"}
        handle = sm.save_async(tmp_path, state, max_file_bytes=16)
        with pytest.raises(OSError, match=r"\[save_async\] .*index.json"):
            sm.save(tmp_path / "next.safetensors", state)
        sm.save(tmp_path / "next.safetensors", state)
        with pytest.raises(OSError, match=r"\[save_async\] .*index.json"):
            handle.wait()

    on_ranks(3, body)


def test_a_run_that_always_saves_to_one_folder_resumes_at_any_size(tmp_path):
    for step, limit in enumerate([1 << 20, 40, 1 << 20]):
        sm.save(tmp_path, {name: np.full(4, step) for name in "abc"}, max_file_bytes=limit)
        assert sm.load(sm.latest_checkpoint(tmp_path))["c"].tolist() == [step] * 4


def test_the_latest_and_the_kept_checkpoints(tmp_path):
    x = {"x": np.arange(4)}
    assert sm.latest_checkpoint(tmp_path / "none") is None
    safetensors.numpy.save_file(x, tmp_path / "step-1")
    for name in ["other-5", "step-99", "step-0100", "step-20", "step-3"]:
        sm.save(f"{tmp_path}/{name}/", x)
    (tmp_path / "step-200").mkdir()
    (tmp_path / "step-300").write_bytes((tmp_path / "step-1").read_bytes()[:-1])
    (tmp_path / "step-2").symlink_to("other-5")
    assert sm.latest_checkpoint(tmp_path) == str(tmp_path / "step-0100")

    sm.save(f"{tmp_path}/step-50/", x, keep_last=2)
    assert {path.name for path in tmp_path.iterdir()} == {
        "other-5",
        *(f"step-{n}" for n in ["1", "2", "20", "50", "99", "0100", "200", "300"]),
    }
    for name, count, cause in [("last", 1, "a name with a number"), ("step-7", 0, "at least 1")]:
        with pytest.raises(ValueError, match=cause):
            sm.save(tmp_path / name, x, keep_last=count)


@pytest.mark.parametrize(
    ("shape", "block", "counts", "is_configured"),
    [
        ((5, 7), (5, 7), (), False),
        ((5, 7), (1, 7), (5,), False),
        ((301, 130), (128, 128), (3, 2), False),
        ((300, 130), (128, 128), (3, 2), True),
        ((2, 8, 64), (1, 4, 32), (2, 2, 2), False),
        ((192, 10), (96, 3), (2, 4), True),
    ],
)
def test_float8_scales_are_applied(tmp_path, shape, block, counts, is_configured):
    random, path = np.random.default_rng(0), tmp_path / "model.safetensors"
    weight = random.normal(size=shape).astype(ml_dtypes.float8_e4m3fn)
    scale = np.asarray(random.uniform(0.5, 2, counts), np.float32)
    entries = [
        ("w_scale_inv", "F32", counts, scale.tobytes()),
        ("w", "F8_E4M3", shape, weight.tobytes()),
    ]
    write_raw(path, entries)
    grid = scale.reshape(counts + (1,) * (len(shape) - len(counts)))
    factors = grid[np.ix_(*(np.arange(n) // size for n, size in zip(shape, block, strict=True)))]
    if is_configured:
        with pytest.raises(ValueError, match="size of a block in doubt"):
            sm.load_into(path, {"w": np.zeros(shape, np.float32)})
        config = {"limit": np.inf, "quantization_config": {"weight_block_size": block}}
        (tmp_path / "config.json").write_text(json.dumps(config))

    def body(ctx):
        for dim in range(len(shape)):
            target = sm.zeros(shape, sm.ProcessMesh(ctx, 3), f"S{dim}", "float16")
            assert list(sm.load_into(path, {"w": target})) == [[], []]
            layouts.check(target, (weight.astype(np.float32) * factors).astype(np.float16))

    on_ranks(3, body)


def test_a_save_casts_floats_but_not_scales(tmp_path):
    state = {"a": np.ones(2), "n": np.arange(2), "q": np.ones(2, np.int8), "q_scale": np.ones(1)}
    sm.save(tmp_path, state, dtype="float16")
    dtypes = {
        n: t.dtype.name
        for n, t in safetensors.numpy.load_file(tmp_path / "model.safetensors").items()
    }
    assert dtypes == {"a": "float16", "n": "int64", "q": "int8", "q_scale": "float64"}


def test_an_unknown_dtype_blocks_only_its_tensor(tmp_path):
    path = tmp_path / "x.safetensors"
    write_raw(path, [("rows", "F4", [8, 1], b"abcd")])
    with pytest.raises(OSError, match="rows of whole bytes"):
        sm.load(path)
    write_raw(path, [("odd", "F6_E2M3", [4], b"abc"), ("x", "U8", [2], b"de")])
    assert sm.load(path, names=["x"])["x"].numpy().tobytes() == b"de"
    assert list(sm.load_into(path, {"x": np.zeros(2, np.uint8)})) == [[], ["odd"]]
    for names in (None, ["odd"]):
        with pytest.raises(OSError, match="'odd' has the unsupported dtype 'F6_E2M3'"):
            sm.load(path, names=names)


@pytest.mark.parametrize("max_file_bytes", [None, 400])
def test_one_name_at_a_time_reads_the_headers_once(tmp_path, max_file_bytes):
    def bytes_read():
        return int(re.findall(r"rchar: (\d+)", Path("/proc/thread-self/io").read_text())[0])

    path = tmp_path / "x"
    for shift in (0, 1):  # The second file is as large as the first.
        tensors = {f"{(k + shift) % 500:03}": np.array([k], np.int32) for k in range(500)}
        sm.save(path, tensors, max_file_bytes=max_file_bytes)
        time.sleep(0.05)  # Until then, the file's times do not vouch for it.
        before, target = bytes_read(), np.zeros(1, np.int32)
        for name, values in tensors.items():
            sm.load_into(path, {name: target})
            assert sm.load(path, names=[name])[name].numpy() == values == target
        assert bytes_read() - before < 4 * sum(p.stat().st_size for p in tmp_path.rglob("*"))


def test_running_out_of_memory_names_the_op_and_the_size(tmp_path):
    path, size = tmp_path / "x.safetensors", 1 << 40
    write_raw(path, [], x={"dtype": "U8", "shape": [size], "data_offsets": [0, size]})
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + size)
    program = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (1 << 38, 1 << 38))
        def tell(work):
            try:
                work()
            except sm.DeviceError as error:
                print(error)
        def body(ctx):
            mesh = sm.ProcessMesh(ctx, 1)
            tell(lambda: sm.load(sys.argv[1], mesh))
            tell(lambda: sm.load(sys.argv[1]))
        sm.run_threads(1, body)
    """
    lines = call(*python(program), path).stdout.splitlines()
    assert len(lines) == 2
    assert all(re.match(rf"\[load\] .*tensor 'x', which has {size} bytes", line) for line in lines)


def test_files_of_format_1_still_load():
    """Commit 58bb350 saved them; tests/io/format-1/README.md has its program."""
    folder = SOURCE_DIR / "tests/io/format-1"
    values = np.arange(15).reshape(5, 3)
    dtypes = ["bool", "int8", "uint16", "int64", "bfloat16", "float8_e5m2", "float32", "complex64"]

    def body(ctx):
        mesh = sm.ProcessMesh(ctx, 2)
        layouts.check(sm.load_npy(folder / "array.npy", mesh, "S1"), values.astype("int64"))
        for name in ("one.safetensors", "folder"):
            loaded = sm.load(folder / name, mesh, lambda _, shape: "S1" if len(shape) > 1 else "R")
            assert sm.inspect(folder / name)["metadata"]["step"] == "7"
            assert {n: (x.shape, str(x.dtype)) for n, x in loaded.items()} == {
                "scalar": ((), "int64"),
                "empty": ((0, 3), "int64"),
            } | {dtype: ((5, 3), dtype) for dtype in dtypes}
            assert loaded["scalar"].numpy() == 14
            for dtype in dtypes:
                stored = loaded[dtype].gather().view("uint8").numpy().tobytes()
                assert stored == values.astype(getattr(ml_dtypes, dtype, dtype)).tobytes()

    on_ranks(2, body)

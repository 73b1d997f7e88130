"""Each spelling gives what the plain one gives, and a doubtful one is refused with its cause."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import stridemesh as sm
from safetensors.numpy import load_file, save_file

from jobs import COMMAND, call, python, succeed


def context(**options: Any) -> sm.Context:
    return sm.run_threads(1, lambda ctx: ctx, **options)[0]


def placed(placements: Any) -> Any:
    def body(ctx: sm.Context) -> Any:
        return sm.DistAttr(sm.ProcessMesh(ctx, "2X2"), (8, 8), placements).placements

    return sm.run_threads(4, body)[0]


READERS = {
    "dtype": lambda typed: sm.empty(1, dtype=typed).dtype,
    "shape": lambda typed: sm.empty(typed).shape,
    "placements": placed,
    "device": lambda typed: sm.zeros(1).to(typed, sm.float32).device,
    "timeout": lambda typed: context(timeout=typed).timeout,
    "bytes": lambda typed: context(staging_bytes=typed).staging_bytes,
}
S0, R = sm.Shard(0), sm.Replicate()

ACCEPTED: list[tuple[str, Any, list[Any]]] = [
    ("dtype", sm.bfloat16, ["bf16", "BF16", " BFloat16\n", "torch.bfloat16", ml_dtypes.bfloat16]),
    ("dtype", sm.float32, ["F32", "torch.float", "np.float32", "<f4", repr(sm.float32)]),
    ("dtype", sm.float16, ["half", "torch.half", "FP16", np.half, np.dtype("f2")]),
    ("dtype", sm.int64, ["I64", "long", "torch.long", "<i8"]),
    ("dtype", sm.float8_e4m3fn, ["F8_E4M3", "e4m3"]),
    ("shape", (8, 8), ["8x8", "8X8", "8,8", " 8 x 8 ", "8*8", "8\u00d78", "8 8", "08x08"]),
    ("shape", (8, 8), ["(8, 8)", "[8,8]", "torch.Size([8, 8])"]),
    ("shape", (8,), ["8", "(8,)"]),
    ("shape", (8, 0), ["8,0", "8x0"]),
    ("shape", (), ["", "()"]),
    ("placements", [S0, R], ["s0,r", " S0 , R ", "Shard(0),Replicate()", "[S(0), R]"]),
    ("placements", [S0, R], ["(Shard(dim=0), Replicate())", ["s0", R], "shard0,replicate"]),
    ("placements", [sm.Partial(), S0], ["p,s0", "(Partial(sum), sm.Shard(0),)", "Partial(),S0"]),
    ("placements", [R, sm.Partial("prod")], ["r,PPROD", "R,Partial(reduce_op='product')"]),
    ("placements", [sm.Shard(1, (3, 5)), R], ["s1[3, 5],r", repr([sm.Shard(1, (3, 5)), R])]),
    ("placements", [sm.Shard(0, block=2), R], ["S0B2,R", repr([sm.Shard(0, block=2), R])]),
    ("device", "cpu", ["CPU", " cpu ", "Cpu:0"]),
    ("timeout", 30, [30, "30", "30s", "30 S", "0.5min", "3e1", timedelta(seconds=30)]),
    ("timeout", 0.5, ["500ms", ".5s"]),
    ("timeout", 5400, ["1h30m", "1.5 hours", "90m", "1:30:00"]),
    ("timeout", float("inf"), ["inf"]),
    ("bytes", 64 << 20, ["64M", "64m", "64MiB", "64 Mi", "65536K", "67108864", "67108864B"]),
    ("bytes", 3 << 29, ["1.5G", "1.5gib"]),
    ("bytes", 2 * 10**9, ["2GB", "2gb", "2e9", 2e9]),
    ("bytes", 2**62 + 1, [str(2**62 + 1)]),
]

REFUSED = [
    ("dtype", "float", "float32 in PyTorch and float64 in NumPy"),
    ("dtype", "FP8", "float8_e4m3fn or float8_e5m2"),
    ("dtype", "i8", "int8 in safetensors and int64 in NumPy"),
    ("dtype", "float8_e4m3", "there is no dtype"),  # Another format than float8_e4m3fn.
    ("dtype", "f16 fp16", "there is no dtype"),
    ("shape", "1,000x750", "thousands"),
    ("shape", "4,096", "thousands"),
    ("shape", "2x3,4", "mixes separators"),
    ("shape", "(8, 8]", "whole numbers"),
    ("shape", "(8, 8", "brackets"),
    ("shape", "8.5", "whole numbers"),
    ("shape", "8-1", "whole numbers"),
    ("shape", "9" * 20, "overflows"),
    ("placements", "Shard(0),Q", "expected a placement at 'q'"),
    ("placements", "(Shard(0), R", "expected ')' at the end"),
    ("placements", "Shard(),R", "expected a number"),
    ("placements", "_StridedShard(dim=0, sf=2),R", "strided shard"),
    ("device", "cuda:-1", "give cpu, cuda or cuda:N"),
    ("device", "cpu:1", "give cpu, cuda or cuda:N"),
    ("timeout", "1:30", "hours and minutes, or minutes and seconds"),
    ("timeout", "1m30", "each number needs a unit"),
    ("timeout", "5 weeks", "the unit 'weeks'"),
    ("timeout", "1s1s", "smaller than the one before"),
    ("timeout", "-5s", "negative"),
    ("timeout", "nan", "give seconds"),
    ("bytes", "1,5G", "decimals or thousands"),
    ("bytes", "64Q", "no unit 'q'"),
    ("bytes", "1.5", "a fraction needs a unit"),
    ("bytes", "1e9T", "overflows"),
    ("bytes", "", "such as 2GB"),
]


@pytest.mark.parametrize(("kind", "value", "spellings"), ACCEPTED)
def test_accepted(kind: str, value: Any, spellings: list[Any]) -> None:
    assert [READERS[kind](typed) for typed in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(("kind", "typed", "cause"), REFUSED)
def test_refused(kind: str, typed: str, cause: str) -> None:
    error = TypeError if kind == "dtype" else ValueError
    with pytest.raises(error, match=re.escape(cause)) as refusal:
        READERS[kind](typed)
    assert f"'{typed}'" in str(refusal.value)


def test_one_placement_needs_no_list() -> None:
    x = sm.zeros((2, 2), sm.ProcessMesh(context(), 1), sm.Shard(1))
    assert x.placements == [sm.Shard(1)]
    with pytest.raises(ValueError, match="'S0,R' as one placement"):
        x.reshard(["S0,R"])


def test_the_size_of_files(tmp_path: Path) -> None:
    sm.save(tmp_path / "out", {name: sm.zeros(256) for name in "abcd"}, max_file_bytes="2K")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 2


def test_the_environment(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("STRIDEMESH_TIMEOUT", "2min")
    monkeypatch.setenv("STRIDEMESH_STAGING_BYTES", "64M")
    assert (context().timeout, context().staging_bytes) == (120, 64 << 20)
    for is_on, words in {False: ["0", "OFF", "False", "no"], True: ["1", "on", "Yes", ""]}.items():
        for word in words:
            monkeypatch.setenv("STRIDEMESH_FINGERPRINTS", word)
            monkeypatch.setenv("STRIDEMESH_DIRECT_COPIES", word)
            assert (context().fingerprints, context().direct_copies) == (is_on, is_on)
    monkeypatch.setenv("STRIDEMESH_TIMEOUT", "0s")
    with pytest.raises(ValueError, match="STRIDEMESH_TIMEOUT='0s'.*positive"):
        context()


def test_a_trace_is_a_switch_or_a_path(tmp_path: Path) -> None:
    program = python("sm.ones(4).clone()")
    for word in ("0", "Off", ""):
        succeed(*program, cwd=tmp_path, STRIDEMESH_TRACE=word)
    assert not list(tmp_path.iterdir())
    for word in ("1", "Off.json"):
        succeed(*program, cwd=tmp_path, STRIDEMESH_TRACE=word)
    assert {file.name for file in tmp_path.iterdir()} == {"stridemesh-trace.json", "Off.json"}


def test_run_reads_and_writes_safetensors(tmp_path: Path) -> None:
    a = np.arange(35, dtype="f2").reshape(5, 7)
    save_file({"a": a, "b": np.arange(3)}, tmp_path / "in.safetensors")
    job = "-np 2 --device CPU --comm MPI --placements Shard(0) --view .T"
    for line in [
        f"{job} --input in.safetensors --tensor a --output one.safetensors",
        "--input one.safetensors --output back.npy",
        "--input back.npy --output last.safetensors",
    ]:
        succeed(COMMAND, "run", *line.split(), cwd=tmp_path)
    for file, name in [("one.safetensors", "a"), ("last.safetensors", "tensor")]:
        np.testing.assert_array_equal(load_file(tmp_path / file)[name], a.T, strict=True)
    for more, cause in [([], "pick one with --tensor"), (["--tensor", "c"], "'c'")]:
        finished = call(COMMAND, "run", "--input", "in.safetensors", *more, cwd=tmp_path)
        assert finished.returncode == 2 and cause in finished.stderr


def test_the_waits_of_a_weight_sync() -> None:
    ctx = context()
    out = sm.Publisher(ctx, {"w": sm.ones(2)}, deadline="1min", timeout=timedelta(minutes=1))
    assert out.wait_for_engines(1, timeout="1ms") == 0
    target = sm.zeros(2)
    weights = sm.Subscriber(ctx=context(), ticket=out.ticket, targets={"w": target}, timeout="30s")
    out.publish(version=1)
    assert weights.pull(timeout="30s") == 1 and target.tolist() == [1, 1]


def test_a_mesh_takes_the_name_of_its_own_cpu() -> None:
    mesh = sm.ProcessMesh(context(), (1,))
    assert sm.ones(2, mesh, "s0", device="CPU").tolist() == [1, 1]
    with pytest.raises(TypeError, match=r"which is cpu.*init\(device="):
        sm.ones(2, mesh, "s0", device="cuda")

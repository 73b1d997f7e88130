"""The dtypes that only move, against PyTorch and the safetensors package."""

import json
import pickle
from pathlib import Path
from typing import Any

import pytest
import stridemesh as sm

torch = pytest.importorskip("torch")
files = pytest.importorskip("safetensors.torch")

NAMES = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]
BYTES = torch.arange(256).to(torch.uint8).reshape(16, 16)


def bytes_of(x: Any) -> Any:
    return torch.from_dlpack(x).view(torch.uint8)


@pytest.mark.parametrize("name", NAMES)
def test_dlpack_shares_them(name: str) -> None:
    tensor = BYTES.view(getattr(torch, name))[1:].T
    x = sm.from_dlpack(tensor)
    back = torch.from_dlpack(x)
    assert x.dtype is getattr(sm, name) is sm.DType[name] and x.dtype not in list(sm.DType)
    assert (back.dtype, back.data_ptr(), back.stride()) == (
        tensor.dtype,
        tensor.data_ptr(),
        (1, 16),
    )
    assert torch.equal(bytes_of(pickle.loads(pickle.dumps(x))), BYTES[1:].T)
    assert name in repr(x)
    with pytest.raises(TypeError, match=rf"\[mul\].*{name}"):
        x * 2


def split(path: Path) -> tuple[Any, bytes]:
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:start]), content[start:]


@pytest.mark.parametrize("name", NAMES)
def test_files_equal_those_of_safetensors(name: str, tmp_path: Path) -> None:
    tensor = BYTES.view(getattr(torch, name))
    ours, theirs = tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"

    def rank(ctx: sm.Context) -> None:
        mesh = sm.ProcessMesh(ctx, (3,))
        sm.save(ours, {"w": sm.distribute(tensor, mesh, "S1")})
        x = sm.load(ours, mesh, {"w": "S0"})["w"]
        assert str(x.dtype) == name and torch.equal(bytes_of(x.gather()), BYTES)
        with pytest.raises(TypeError, match=f"'w'.*{name}"):
            sm.load_into(ours, {"w": sm.zeros((16, 16), mesh, "S0")})

    sm.run_threads(3, rank)
    if "fnuz" in name:  # safetensors 0.7 lacks these.
        assert f'"dtype":"F8_{name[7:].upper()}"'.encode() in ours.read_bytes()
    else:
        files.save_file({"w": tensor}, theirs)
        (header, data), expected = split(ours), split(theirs)
        del header["w"]["stridemesh.checksum"]
        assert (header, data) == expected


def test_a_load_does_not_put_floats_into_narrow_weights(tmp_path: Path) -> None:
    path = tmp_path / "model.safetensors"
    files.save_file({"up.weight": torch.full((2, 2), 1.5), "a": torch.ones(2)}, path)
    other = sm.zeros((2,))
    with pytest.raises(ValueError, match="'up.weight' is float32, but its target is int8"):
        sm.load_into(path, {"a": other, "up.weight": sm.zeros((2, 2), dtype=sm.int8)})
    fp8 = {"up.weight": sm.zeros((2, 2), dtype=sm.float8_e4m3fn), "up.weight_scale": sm.ones(())}
    with pytest.raises(ValueError, match="'up.weight_scale', which nothing writes"):
        sm.load_into(path, {"a": other, **fp8}, strict=False)
    assert other.tolist() == [0, 0]

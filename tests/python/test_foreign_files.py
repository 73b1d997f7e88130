"""NumPy's archives, the folders of other libraries, and `stridemesh convert`."""

import json
import os
import random
import shutil
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import stridemesh as sm
from safetensors.numpy import load_file, save_file

from jobs import COMMAND, call, on_ranks, succeed

Arrays = dict[str, Any]
WRITERS = [np.savez, np.savez_compressed]


def noise(*shape: int, dtype: str = "f4") -> np.ndarray:
    return np.random.default_rng(shape).integers(0, 100, shape).astype(dtype)


def assert_same(loaded: Arrays, wanted: Arrays) -> None:
    assert sorted(loaded) == sorted(wanted)
    for name, array in wanted.items():
        got = np.asarray(loaded[name])
        assert got.dtype == array.dtype.newbyteorder("=") and np.array_equal(got, array), name


def load_folder(folder: Path) -> Arrays:
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize("write", WRITERS)
def test_npz_loads_in_any_layout(tmp_path: Path, write: Any) -> None:
    arrays = {
        "large": noise(900, 1000),
        "fortran": np.asfortranarray(noise(5, 6, 7, dtype="i2")),
        "big/endian": noise(4, 3, dtype=">f8"),
        "scalar": np.array(0.5),
        "empty": noise(0, 3),
    }
    path = tmp_path / "a.npz"
    write(path, **arrays)
    assert_same(sm.load(path), arrays)

    def body(ctx: sm.Context) -> None:
        mesh = sm.ProcessMesh(ctx, 3)
        for placement in ("S0", "S1"):
            rule = {name: placement for name in arrays if name != "scalar"}
            assert_same({k: v.gather() for k, v in sm.load(path, mesh, rule).items()}, arrays)

    on_ranks(3, body)
    targets = {"large": np.zeros((900, 1000), "f8")}
    sm.load_into(path, targets)
    assert np.array_equal(targets["large"], arrays["large"])


def test_npz_with_zip64_a_comment_and_arrays_that_are_no_tensors(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    path = tmp_path / "a.npz"
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    np.savez(path, text=np.array(["a"]), objects=np.array([{}]), x=noise(7))
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"made by a test"
    assert b"PK\6\6" in path.read_bytes()
    assert_same(sm.load(path, names=["x"]), {"x": noise(7)})
    assert sorted(sm.inspect(path)["unreadable"]) == ["objects", "text"]
    with pytest.raises(OSError, match="'objects' cannot be read: .* pickled objects"):
        sm.load(path)


@pytest.mark.parametrize("write", WRITERS)
def test_a_damaged_npz_is_refused_or_right(tmp_path: Path, write: Any) -> None:
    arrays, path = {"a": noise(3, 4), "b": noise(50, dtype="u1")}, tmp_path / "a.npz"
    write(path, **arrays)
    good = path.read_bytes()
    places = set(range(len(good)))
    if write is np.savez:  # Only convert and --verify check the CRC of stored arrays.
        with zipfile.ZipFile(path) as archive:
            for data in map(archive.read, archive.namelist()):
                places -= set(range(good.index(data), good.index(data) + len(data)))
    generator, refused = random.Random(0), 0
    for place in sorted(places):
        bad = bytearray(good)
        bad[place] ^= generator.randrange(1, 256)
        path.write_bytes(bad)
        try:
            assert_same(sm.load(path), arrays)
        except OSError:
            refused += 1
        path.write_bytes(good[:place])
        with pytest.raises(OSError):
            sm.load(path)
    assert refused > len(places) / 3


def put_files(folder: Path, names: str) -> None:
    """Each holds its own number. An index lists a shard that does."""
    for number, name in enumerate(names.split()):
        shard = f"part-{number}-of-9.safetensors" if name.endswith(".json") else name
        save_file({"x": np.array(number)}, folder / shard)
        if shard != name:
            (folder / name).write_text(json.dumps({"weight_map": {"x": shard}}))


@pytest.mark.parametrize(
    "names",
    [
        "diffusion_pytorch_model.safetensors diffusion_pytorch_model.fp16.safetensors",
        "diffusion_pytorch_model.safetensors.index.json diffusion_pytorch_model.bin",
        "diffusion_pytorch_model.safetensors.fp16.index.json",
        "adapter_model.safetensors adapter_model.bin optimizer.pt training_args.bin",
        "consolidated.safetensors model-00001-of-00002.safetensors",
        "model.safetensors.index.json consolidated.safetensors",
        "model.fp16.safetensors pytorch_model.fp16.bin model.safetensors.partial",
        "model.safetensors.index.fp16.json model.fp16-00001-of-00002.safetensors",
        "pytorch_model.bin.index.json model.fp16.safetensors",
    ],
)
def test_a_folder_gives_its_first_file_until_a_save(tmp_path: Path, names: str) -> None:
    put_files(tmp_path, names)
    assert_same(sm.load(tmp_path), {"x": np.array(0)})
    for limit in (10, None):
        arrays = {"y": noise(3), "z": noise(limit or 1)}
        sm.save(tmp_path, arrays, max_file_bytes=limit)
        assert_same(sm.load(tmp_path), arrays)


@pytest.mark.parametrize(
    "names",
    [
        "model.bf16.safetensors model.fp16.safetensors",
        "adapter_model.safetensors pytorch_model.bin",
        "first.safetensors second.pt",
    ],
)
def test_an_ambiguous_folder_lists_its_candidates(tmp_path: Path, names: str) -> None:
    put_files(tmp_path, names)
    with pytest.raises(OSError, match="name one of .*'{}', '{}'".format(*names.split())):
        sm.load(tmp_path)


@pytest.mark.parametrize("write", WRITERS)
def test_convert_casts_and_splits_arrays_of_many_blocks(tmp_path: Path, write: Any) -> None:
    arrays = {
        "rows": noise(2, 2_200_000, dtype="u1"),
        "tall": np.asfortranarray(noise(1_200_000, 2, dtype="u1")),
        "square": np.asfortranarray(noise(1500, 1500, dtype="u1")),
        "floats": noise(3, 5),
        "scalar": np.array(7),
        "empty": noise(0, 2, dtype="i4"),
    }
    write(tmp_path / "a.npz", **arrays)
    options = ["--dtype", "fp16", "--max-file-bytes", "2.5MB"]
    report = succeed(COMMAND, "convert", "a.npz", "out", *options, cwd=tmp_path)
    assert report == "wrote 6 tensors, 8.6 MiB in 3 files\n"
    wanted = arrays | {"floats": noise(3, 5, dtype="f2")}
    assert_same(load_folder(tmp_path / "out"), wanted)
    assert_same(sm.load(tmp_path / "out"), wanted)


def test_convert_applies_scales_and_carries_the_config_over(tmp_path: Path) -> None:
    weight, scale = noise(8, 8).astype(ml_dtypes.float8_e4m3fn), noise(2, 2) / 8
    source, out = tmp_path / "fp8", tmp_path / "out"
    sm.save(f"{source}/", {"up.weight": weight, "up.weight_scale_inv": scale}, {"k": "v"})
    kept = {"limit": [0.0, float("inf")], "note": 'a "dtype": "float16"'}
    config = {"dtype": "bfloat16", "quantization_config": {"weight_block_size": [4, 4]}}
    (source / "config.json").write_text(json.dumps(config | kept, indent=1))
    (tmp_path / "blob").write_text("words")
    (source / "tokenizer.json").symlink_to("../blob")
    (source / "optimizer.pt").write_text("stays behind")

    for _ in ("a new folder", "one that is there"):
        succeed(COMMAND, "convert", source, out, "--dtype", "float32")
        assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "tokenizer.json"]
        assert json.loads((out / "config.json").read_text()) == {"dtype": "float32"} | kept
        assert (out / "tokenizer.json").read_text() == "words"
        wanted = weight.astype("f4") * scale.repeat(4, 0).repeat(4, 1)
        assert_same(load_folder(out), {"up.weight": wanted})
        assert sm.inspect(out)["metadata"] == {"format": "pt", "k": "v"}
        succeed(COMMAND, "convert", source, out)
        assert sorted(sm.inspect(out)["tensors"]) == ["up.weight", "up.weight_scale_inv"]
        assert (out / "config.json").read_text() == (source / "config.json").read_text()
    shutil.rmtree(out)
    (source / "config.json").write_text(json.dumps(config))
    succeed(COMMAND, "convert", source, source, "--dtype", "fp16")
    assert json.loads((source / "config.json").read_text()) == {"dtype": "float16"}
    assert_same(load_folder(source), {"up.weight": wanted.astype("f2")})


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz"])
def test_corruption_stops_convert_and_verify(tmp_path: Path, name: str) -> None:
    path, x = tmp_path / name, noise(100)
    np.savez(path, x=x) if name == "a.npz" else sm.save(path, {"x": x})
    report = json.loads(succeed(COMMAND, "inspect", path, "--verify", "--json"))
    assert (report["verified"], report["tensors"][0]["has_checksum"]) == (1, name != "a.npz")
    path.write_bytes(path.read_bytes().replace(x.tobytes(), x[::-1].tobytes()))
    for code, *words in ([1, "inspect", path, "--verify"], [2, "convert", path, tmp_path / "out"]):
        finished = call(COMMAND, *words)
        assert finished.returncode == code and "corrupt: tensor 'x'" in finished.stderr
    assert os.listdir(tmp_path) == [name]
    succeed(COMMAND, "convert", path, tmp_path / "b.safetensors", "--no-verify")
    assert_same(load_file(tmp_path / "b.safetensors"), {"x": x[::-1]})


def test_convert_refuses_bad_options(tmp_path: Path) -> None:
    np.save(tmp_path / "x.npy", noise(4))
    for words, cause in {
        "out.npz": "must be a folder or end in .safetensors",
        "out --dtype int8": "dtype must be float16",
        "out --max-file-bytes lots": "such as 2GB",
        "out.safetensors --max-file-bytes 2GB": "needs a folder",
        "out --prefix model.": "begins with 'model.'",
    }.items():
        finished = call(COMMAND, "convert", "x.npy", *words.split(), cwd=tmp_path)
        assert finished.returncode == 2 and cause in finished.stderr
    assert os.listdir(tmp_path) == ["x.npy"]
    succeed(COMMAND, "convert", "x.npy", "out", cwd=tmp_path)
    assert_same(load_folder(tmp_path / "out"), {"x": noise(4)})

"""The files that torch.save and torch.distributed.checkpoint write."""

import argparse
import collections
import dataclasses
import io
import json
import os
import pickle
import random
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import stridemesh as sm
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from jobs import COMMAND, on_ranks, succeed
from torch_ranks import job, mesh_of, placements_of, spread

Tensors = dict[str, torch.Tensor]

VALUES: dict[str, tuple[object, object]] = {
    "numbers": ([None, True, -3, 70000, 2.0, float("inf")],) * 2,
    "large": ([2**127 + 5, -(2**70), -(2**63), 2**63],) * 2,
    "text": ('é"\n',) * 2,
    "betas": ((0.9, ()), {"$tuple": [0.9, {"$tuple": []}]}),
    "bytes": ([b"\0a\xff", b""], [{"$bytes": "0061ff"}, {"$bytes": ""}]),
    "set": ({3}, {"$set": [3]}),
    "dtype": (torch.bfloat16, {"$dtype": "bfloat16"}),
    "device": (torch.device("cuda", 1), {"$device": "cuda:1"}),
    "size": (torch.Size([2]), {"$tuple": [2]}),
    "args": (argparse.Namespace(lr=1), {"$unreadable": "argparse.Namespace"}),
    "dicts": (
        ({(): 1, "a": {"b": 2}, "c": {"$d": 3}, "e": collections.Counter([30])},),
        {
            "$tuple": [
                {
                    "$dict": [
                        [{"$tuple": []}, 1],
                        ["a", {"b": 2}],
                        ["c", {"$dict": [["$d", 3]]}],
                        ["e", {"$counter": [[30, 1]]}],
                    ]
                }
            ]
        },
    ),
}
SAVED_VALUES = {name: pair[0] for name, pair in VALUES.items()}
WANTED_VALUES = {name: json.dumps(pair[1], ensure_ascii=False) for name, pair in VALUES.items()}


def ramp(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)


def assert_same(loaded: dict[str, Any], wanted: Tensors) -> None:
    assert sorted(loaded) == sorted(wanted)
    for name, tensor in wanted.items():
        got = torch.from_dlpack(loaded[name])
        assert (got.dtype, got.shape) == (tensor.dtype, tensor.shape), name
        assert got.tolist() == tensor.tolist(), name


def assert_loads_in_any_layout(path: Path, wanted: Tensors) -> None:
    assert_same(sm.load(path), wanted)

    def body(ctx: sm.Context) -> None:
        mesh = sm.ProcessMesh(ctx, 3)
        for rule in (
            lambda _, shape: "S0" if shape else "R",
            lambda _, shape: f"S{len(shape) - 1}b2" if shape else "R",
        ):
            assert_same({k: v.gather() for k, v in sm.load(path, mesh, rule).items()}, wanted)

    on_ranks(3, body)


def values_of(path: Path) -> dict[str, str]:
    values = sm.inspect(path)["values"]
    return {k: json.dumps(json.loads(text), ensure_ascii=False) for k, text in values.items()}


# The tensor, its mesh and its placements.
SHARDED = {
    "model.rows": (ramp(5, 6), "line", "S0"),  # The last chunk is empty.
    "model.grid": (ramp(7, 5, 3, dtype=torch.bfloat16), "square", "S1,S0"),
    "model.nested": (ramp(9, 2, dtype=torch.int64), "square", "S0,S0"),
    "model.copies": (ramp(4, 6).to(torch.float8_e4m3fn), "square", "R,S1"),
}
PLAIN = {"step": torch.tensor(3.0), "turned": ramp(3, 4).T, "empty": ramp(0, 2)}
IN_DCP = {name: entry[0] for name, entry in SHARDED.items()} | PLAIN


def save_with_dcp(folder: Path) -> None:
    model = {
        name.removeprefix("model."): spread(tensor, mesh_of(mesh), placements_of(placements))
        for name, (tensor, mesh, placements) in SHARDED.items()
    }
    dcp.save({"model": model, "groups": [{"lr": 0.1}]} | PLAIN | SAVED_VALUES, checkpoint_id=folder)


@pytest.fixture(scope="module")
def original(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("dcp")
    job().run(save_with_dcp, folder)
    return folder


@pytest.fixture
def folder(original: Path, tmp_path: Path) -> Path:
    return shutil.copytree(original, tmp_path / "step-20")


def test_a_dcp_folder_loads_in_any_layout(folder: Path) -> None:
    assert_loads_in_any_layout(folder, IN_DCP)
    assert values_of(folder) == WANTED_VALUES | {"groups.0.lr": "0.1"}


def test_only_the_chunks_that_are_needed_are_looked_at(folder: Path) -> None:
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for index, place in metadata.storage_data.items():
        if index.fqn == "model.grid":
            with open(folder / place.relative_path, "r+b") as file:
                file.seek(place.offset)
                file.write(bytes(place.length))
    assert_same(sm.load(folder, names=["model.rows"]), {"model.rows": IN_DCP["model.rows"]})
    with pytest.raises(OSError, match=r"distcp: the zip archive .*is cut off or corrupt"):
        sm.load(folder)


def test_copies_of_a_dcp_folder_are_compared(folder: Path, tmp_path: Path) -> None:
    copy = shutil.copytree(folder, tmp_path / "copy")

    def load(ctx: sm.Context) -> None:
        loaded = sm.load([folder, copy][ctx.rank], sm.ProcessMesh(ctx, 2))
        assert_same({k: v.gather() for k, v in loaded.items()}, IN_DCP)

    on_ranks(2, load)
    last_row, file = IN_DCP["model.rows"][4].numpy().tobytes(), copy / "__2_0.distcp"
    file.write_bytes(file.read_bytes().replace(last_row, last_row[::-1]))
    with pytest.raises(OSError, match="find different values"):
        on_ranks(2, load)


def places_of(metadata: Any) -> list[Any]:
    return [place for index, place in metadata.storage_data.items() if index.fqn == "model.rows"]


def chunks_of(metadata: Any) -> list[Any]:
    return metadata.state_dict_metadata["model.rows"].chunks


FLAWS: list[tuple[Callable[[Any], object], str]] = [
    (lambda m: chunks_of(m).pop(1), "overlap, or do not cover"),
    (lambda m: chunks_of(m).__setitem__(1, chunks_of(m)[0]), "overlap, or do not cover"),
    (lambda m: setattr(chunks_of(m)[2], "sizes", torch.Size([2, 6])), "but a chunk of shape"),
    (lambda m: setattr(places_of(m)[0], "relative_path", "../x"), "outside the folder"),
    (lambda m: setattr(places_of(m)[0], "relative_path", "/x"), "outside the folder"),
    (lambda m: setattr(places_of(m)[0], "relative_path", "gone"), "gone: cannot open"),
    (lambda m: vars(places_of(m)[0]).update(vars(places_of(m)[1])), "two entries at byte"),
    (lambda m: setattr(places_of(m)[0], "offset", 10**9), "is cut off"),
    (
        lambda m: setattr(places_of(m)[0], "transform_descriptors", ["stream.zstd/1"]),
        "compressed .* 'stream.zstd/1'",
    ),
    (
        lambda m: setattr(m.state_dict_metadata["model.rows"].properties, "dtype", torch.int32),
        r"is not the int32 of shape \(2, 6\)",
    ),
]


def test_flawed_dcp_metadata_is_refused(folder: Path) -> None:
    good = (folder / ".metadata").read_bytes()
    for spoil, cause in FLAWS:
        metadata = pickle.loads(good)
        spoil(metadata)
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))
        with pytest.raises(OSError, match=cause):
            sm.load(folder)


def test_the_latest_checkpoint_can_be_a_dcp_folder(folder: Path, tmp_path: Path) -> None:
    unfinished = shutil.copytree(folder, tmp_path / "step-30")
    (unfinished / ".metadata").unlink()
    with pytest.raises(OSError, match="unfinished save"):
        sm.load(unfinished)
    os.truncate(shutil.copytree(folder, tmp_path / "step-40") / "__3_0.distcp", 100)
    for name in ("rng_0.pt", "step-50.pt", "last.pt"):
        torch.save({"x": ramp(2)}, tmp_path / name)
    assert sm.latest_checkpoint(tmp_path) == str(folder)

    sm.save(f"{tmp_path}/step-60/", {"x": ramp(2)}, keep_last=1)
    sm.save(folder, {"new": ramp(2)})
    assert_same(sm.load(folder), {"new": ramp(2)})
    assert_same(sm.load(folder / ".metadata"), IN_DCP)


def test_convert_takes_a_model_out_of_a_dcp_folder(folder: Path, tmp_path: Path) -> None:
    succeed(COMMAND, "convert", folder, tmp_path / "all.safetensors")
    assert_same(load_file(tmp_path / "all.safetensors"), IN_DCP)
    assert values_of(tmp_path / "all.safetensors") == values_of(folder)
    succeed(COMMAND, "convert", folder, tmp_path / "out", "--prefix", "model.", "--dtype", "fp16")
    wanted = {
        name.removeprefix("model."): tensor.half() if tensor.is_floating_point() else tensor
        for name, (tensor, _, _) in SHARDED.items()
    }
    assert_same(load_file(tmp_path / "out/model.safetensors"), wanted)


def views() -> Tensors:
    base, marked = ramp(6, 8, 10), ramp(3)
    marked.note = "an attribute"  # type: ignore[attr-defined]
    return {
        "base": base,
        "tied": base.detach(),
        "row": base[2],
        "permuted": base[1:].permute(2, 0, 1),
        "columns": base[:, 1:, 3:7],
        "steps": base[::2, 5, 1::3].T,
        "long": ramp(3, 3000)[:, 1:],
        "expanded": base[0, 0, :4].expand(3, 1, 4),
        "windows": base[0, 0].unfold(0, 4, 2),
        "scalar": base[1, 2, 3],
        "empty": base[:0],
        "parameter": torch.nn.Parameter(ramp(2, 2, dtype=torch.bfloat16)),
        "marked": marked,
        "mask": ramp(5, dtype=torch.bool),
    }


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_torch_save_files_load_in_any_layout(tmp_path: Path, options: dict[str, Any]) -> None:
    path, tensors = tmp_path / "x.pt", views()
    state = {"model": collections.OrderedDict(tensors), "state": {0: [ramp(2), 5]}}
    torch.save(state | SAVED_VALUES, path, **options)
    wanted = {f"model.{name}": x.detach() for name, x in tensors.items()} | {"state.0.0": ramp(2)}
    assert_loads_in_any_layout(path, wanted)
    assert values_of(path) == WANTED_VALUES | {"state.0.1": "5"}
    out = tmp_path / "out.safetensors"
    succeed(COMMAND, "convert", path, out)
    assert_same(sm.load(out), wanted)
    lines = succeed(COMMAND, "inspect", out, "--verify").splitlines()
    assert {"alias model.tied: model.base", "value state.0.1: 5"} < set(lines)
    assert "verified by checksum or CRC: 14 of 14 tensors" in lines


def test_an_index_of_pytorch_model_files(tmp_path: Path) -> None:
    table = ramp(4, 3)
    parts = [{"embed": table, "head": table}, {"norm": ramp(3, dtype=torch.uint16)}]
    files = [f"pytorch_model-0000{k}-of-00002.bin" for k in (1, 2)]
    torch.save(parts[0], tmp_path / files[0])
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(parts[1], tmp_path / files[1])
    finally:
        torch.serialization.set_crc32_options(True)
    weight_map = {name: file for file, part in zip(files, parts, strict=True) for name in part}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_loads_in_any_layout(tmp_path, parts[0] | parts[1])
    assert "CRC: 1 of 2 tensors" in succeed(COMMAND, "inspect", tmp_path, "--verify")


def test_what_is_no_dense_tensor_does_not_block_the_rest(tmp_path: Path) -> None:
    path = tmp_path / "x.pt"
    odd = {
        "conjugate": ramp(2, dtype=torch.complex64).conj(),
        "meta": ramp(2).to("meta"),
        "sparse": ramp(2).to_sparse(),
    }
    torch.save(odd | {"x": ramp(2)}, path)
    assert list(sm.inspect(path)["unreadable"]) == list(odd)
    assert_same(sm.load(path, names=["x"]), {"x": ramp(2)})
    torch.save(ramp(2), path)
    assert_same(sm.load(path), {"tensor": ramp(2)})
    torch.save(torch.nn.Linear(1, 1), path)
    with pytest.raises(OSError, match="torch.nn.modules.linear.Linear.*state_dict"):
        sm.load(path)


@dataclasses.dataclass
class Command:
    line: str

    def __reduce__(self) -> tuple[object, ...]:
        return os.system, (self.line,)


def test_no_code_in_a_pickle_runs(folder: Path, tmp_path: Path) -> None:
    command = Command(f"touch {tmp_path}/ran")
    torch.save({"x": ramp(2), "command": command}, tmp_path / "x.pt")
    assert values_of(tmp_path / "x.pt") == {"command": '{"$unreadable": "posix.system"}'}
    (folder / ".metadata").write_bytes(pickle.dumps(command))
    with pytest.raises(OSError, match="does not describe a distributed checkpoint"):
        sm.load(folder)
    assert not (tmp_path / "ran").exists()


def test_shared_references_and_cycles_are_limited(tmp_path: Path) -> None:
    lists: list[object] = []
    dicts: dict[str, object] = {}
    for _ in range(60):
        lists, dicts = [lists, lists], {"a": dicts, "b": dicts}
    cycle: list[object] = []
    cycle.append(cycle)
    for value in (lists, dicts, {(): lists}, ["x" * 10_000] * 10_000, cycle):
        torch.save({"x": value}, tmp_path / "x.pt")
        with pytest.raises(OSError, match="contains itself" if value is cycle else "expand to"):
            sm.inspect(tmp_path / "x.pt")
    torch.save({"a.b": 1, "a": {"b": 2}}, tmp_path / "x.pt")
    with pytest.raises(OSError, match="'a.b' appears twice"):
        sm.inspect(tmp_path / "x.pt")


def mutants(good: bytes, count: int, kept: bytes = b"") -> Iterator[bytes]:
    """Copies with a few bytes changed, none of them in `kept`."""
    generator, start = random.Random(0), good.index(kept)
    places = [*range(start), *range(start + len(kept), len(good))]
    for _ in range(count):
        bad = bytearray(good)
        for place in generator.sample(places, generator.randint(1, 2)):
            bad[place] ^= generator.choice([1, 2, 128, generator.randrange(1, 256)])
        yield bytes(bad)


def refusals(path: Path, file: Path, contents: Iterator[bytes], check: Callable[..., None]) -> int:
    count = 0
    for content in contents:
        file.write_bytes(content)
        try:
            check(sm.load(path))
        except OSError:
            count += 1
    return count


def test_damaged_files_are_refused_or_right(folder: Path, tmp_path: Path) -> None:
    def check_dcp(loaded: dict[str, Any]) -> None:
        """A name may have changed, since .metadata has no checksum."""
        names = loaded.keys() & IN_DCP.keys() - {"empty"}
        assert_same({name: loaded[name] for name in names}, {name: IN_DCP[name] for name in names})

    metadata = folder / ".metadata"
    assert refusals(folder, metadata, mutants(metadata.read_bytes(), 500), check_dcp) > 250

    path, base = tmp_path / "x.pt", ramp(4, 6)
    tensors = {"a": base.T, "b": base[1:, ::2]}
    torch.save(tensors, path)
    good = path.read_bytes()
    damaged = mutants(good, 1000, base.numpy().tobytes())
    assert refusals(path, path, damaged, lambda loaded: assert_same(loaded, tensors)) > 250

    # With a right CRC, a changed pickle is just another one. It must not reach past its storage.
    def rezipped(text: bytes) -> bytes:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr("x/data.pkl", text)
            archive.writestr("x/data/0", base.numpy().tobytes())
        return buffer.getvalue()

    def check_inside(loaded: dict[str, Any]) -> None:
        for tensor in loaded.values():
            assert torch.isin(torch.from_dlpack(tensor), base).all()

    text = zipfile.ZipFile(io.BytesIO(good)).read("x/data.pkl")
    assert 250 < refusals(path, path, map(rezipped, mutants(text, 1000)), check_inside) < 1000

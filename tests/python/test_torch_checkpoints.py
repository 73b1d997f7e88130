"""save, save_async and load_into on nested states: values, objects, failures and series."""

import copy
import math
import random
from collections import Counter, OrderedDict, namedtuple
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import stridemesh as sm
import stridemesh.torch as smt
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.optim import lr_scheduler
from torch.testing._internal.two_tensor import TwoTensor

from torch_ranks import Wrapped, assert_holds, job, mesh_of, placements_of, spread
from torch_training import (
    Net,
    assert_same,
    sharded,
    stored,
    trained,
    training,
)

Pair = namedtuple("Pair", ["first", "second"])


def everything() -> dict[Any, Any]:
    return {
        "numbers": [1, -(2**100), 0.1, math.inf, math.nan, True, None, 1j],
        "text": {"é": 'a"\n\ud800', "tag": [{"$tuple": [1]}], "": b"\x00\xff"},
        "keys": {1: "a", (2, "b"): {3.5: None}, "1": {"$set": 2}},
        "kinds": ((), [], {}, {1, "a"}, Counter({3: 2}), torch.bfloat16, torch.device("cpu")),
        "mixed": [torch.arange(3), (np.arange(4.0).reshape(2, 2).T[::-1], 7), {5: torch.ones(())}],
        "dots": {"a.b": torch.zeros(0, 2), "a": {"c.d": 1, "e": {}}, "0": np.array(True)},
        "long": [torch.tensor(k) for k in range(12)],
        8: {"0": 1, "1": 2},
    }


def test_placeholders_get_what_was_saved(tmp_path: Path) -> None:
    state = everything()
    smt.save(tmp_path / "a", {"all": state})
    for target in ({"all": None}, {"all": {}}, {"all": dict.fromkeys(state)}):
        assert list(smt.load_into(tmp_path / "a", target)) == [[], []]
        assert_same(target["all"], state)
    assert stored(tmp_path / "a")["all.mixed.1.0"].tolist() == [[1, 3], [0, 2]]


def test_the_targets_containers_and_arrays_stay(tmp_path: Path) -> None:
    def make(k: int) -> dict[str, Any]:
        inner = OrderedDict(array=np.full(3, k), pair=Pair(torch.full((2,), k), k), count=k)
        return {"inner": inner, "list": [torch.full((1,), k), k], "history": [{"loss": 1.0}] * k}

    smt.save(tmp_path / "a.safetensors", {**make(3), "rate": np.float32(0.5)})
    state = {**make(0), "rate": 0}

    def parts() -> list[Any]:
        inner = state["inner"]
        return [inner, inner["array"], inner["pair"].first, state["list"], state["list"][0]]

    before = parts()
    smt.load_into(tmp_path / "a.safetensors", state)
    assert_same(state, {**make(3), "rate": 0.5})
    assert list(map(id, before)) == list(map(id, parts()))


class Noted(nn.Linear):
    note: Any = None

    def get_extra_state(self) -> Any:
        return self.note

    def set_extra_state(self, state: Any) -> None:
        self.note = state


def test_extra_state_changes_its_type_and_size(tmp_path: Path) -> None:
    notes = [None, torch.arange(3), torch.ones(5), {"z": 1, "a": (2,)}, {"t.u": [torch.ones(2), 3]}]
    for saved in notes:
        model = nn.Sequential(Noted(2, 2))
        model[0].note = saved
        smt.save(tmp_path, model)
        for before in notes:
            model[0].note = copy.deepcopy(before)
            smt.load_into(tmp_path, model)
            assert_same(model[0].note, saved)


class Meter:
    def __init__(self, **fields: Any) -> None:
        self.fields = fields

    def state_dict(self) -> dict[str, Any]:
        return self.fields

    def load_state_dict(self, fields: dict[str, Any]) -> None:
        if fields.get("refused_on") == (dist.get_rank() if dist.is_initialized() else 0):
            raise KeyError("no")
        self.fields = fields


def test_objects_get_what_they_gave(tmp_path: Path) -> None:
    def make(k: int) -> dict[str, Any]:
        optimizer = torch.optim.SGD([torch.ones(1)], lr=1.0)
        parts = [
            lr_scheduler.LinearLR(optimizer, 0.1),
            lr_scheduler.CosineAnnealingLR(optimizer, 9),
        ]
        schedulers = [lr_scheduler.SequentialLR(optimizer, parts, [2])]
        for _ in range(k):
            optimizer.step()
            schedulers[0].step()
        return {
            "schedulers": [*schedulers, lr_scheduler.LambdaLR(optimizer, lambda step: 1)],
            "scaler": torch.amp.GradScaler("cpu", init_scale=2.0**k),
            "unused": torch.amp.GradScaler("cpu", enabled=False),
            "grown": Meter(step=k, **({"t": torch.ones(k)} if k else {})),
            "ordered": Meter(seen=dict.fromkeys("cba"[:k])),
        }

    def states(state: dict[str, Any]) -> Any:
        return [x.state_dict() for x in (*state["schedulers"], *list(state.values())[1:])]

    smt.save(tmp_path, make(3))
    smt.load_into(tmp_path, state := make(0))
    assert_same(states(state), states(make(3)))
    assert list(state["ordered"].fields["seen"]) == ["c", "b", "a"]


def test_wrong_arguments(tmp_path: Path) -> None:
    meta = torch.ones(2, device="meta")
    for state, error, text in [
        (torch.ones(2), TypeError, r"\[save\] state must be a dict"),
        ({"a": {"b": [Path()]}}, TypeError, r"\[save, 'a.b'\] cannot save a PosixPath"),
        ({"a.b": 1, "a": {"b": torch.ones(1)}}, ValueError, "two entries .* 'a.b'"),
        ({"a": [meta]}, TypeError, r"\[save, 'a.0'\] .* 'meta'"),
        ({"a": torch.ones(2).to_sparse()}, TypeError, r"\[save, 'a'\] .* not strided"),
        ({"a": TwoTensor(torch.ones(2), torch.ones(2))}, TypeError, r"\[save, 'a'\] .* wraps"),
        ({"a": np.array(["x"])}, TypeError, r"\[save, 'a'\]"),
    ]:
        with pytest.raises(error, match=text):
            smt.save(tmp_path / "no", state)
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"\[save, 'a'\] PyTorch has freed"):
        smt.save(tmp_path / "no", {"a": freed})
    assert not list(tmp_path.iterdir())
    smt.save(tmp_path, {"a": 1, "t": torch.ones(2)})
    for state, options, error, text in [
        ({"b": 0}, {}, ValueError, "has no value 'b'"),
        ({"t": torch.ones(3)}, {}, ValueError, "'t' .* has shape"),
        ({"a": sm.PerRank(0)}, {}, ValueError, "has no value 'a@rank0'"),
        ({}, {"load_weights": print}, TypeError, "takes the place of state"),
        ({"t": meta}, {"rename": 3}, TypeError, "rename must be a function or a dict"),
    ]:
        with pytest.raises(error, match=text):
            smt.load_into(tmp_path, state, **options)


def test_autograd_hears_of_a_load(tmp_path: Path) -> None:
    smt.save(tmp_path, {"w": torch.ones(2)})
    w = torch.zeros(2, requires_grad=True)
    loss = (w * w).sum()
    smt.load_into(tmp_path, {"w": w})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def generators(seed: int) -> tuple[dict[str, Any], Callable[[], list[float]]]:
    own, new = torch.Generator().manual_seed(seed), np.random.default_rng(seed)
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    each = {"own": own, "default": torch.default_generator, "python": random, "numpy": np.random}

    def draw() -> list[float]:
        numbers = [torch.rand((), generator=own), torch.rand(()), random.gauss(0, 1)]
        return [*map(float, numbers), np.random.randn(), new.random()]

    draw()
    return {"rng": sm.PerRank(each), "new": sm.PerRank(new)}, draw


def per_rank(folder: Path) -> None:
    rank = dist.get_rank()
    state, draw = generators(rank)
    plain = [np.random.get_state(), torch.full((rank,), rank), random.getstate()]
    smt.save(folder, state | {"plain": sm.PerRank(plain), "step": 5})
    expected = draw()
    state, draw = generators(9)
    smt.load_into(folder, state | {"plain": (loaded := sm.PerRank(None))})
    assert draw() == expected
    assert_same(loaded.value, plain)
    for value in (rank, torch.tensor(rank), torch.Generator().manual_seed(rank)):
        with pytest.raises(ValueError, match="'x' .* pass it as PerRank"):
            smt.save(folder / "no", {"x": value})


def test_per_rank(tmp_path: Path) -> None:
    job().run(per_rank, tmp_path)
    expected = generators(9)[1]()
    state, draw = generators(9)
    state["step"] = 0
    with pytest.raises(ValueError, match="is PerRank, .* for 4 ranks, not 1"):
        smt.load_into(tmp_path, state)
    assert state["step"] == 0
    assert smt.load_into(tmp_path, state, skip_per_rank=True).missing_keys == ["new", "rng"]
    assert (state["step"], draw()) == (5, expected)


def failures(folder: Path) -> None:
    rank = dist.get_rank()

    class Broken(Meter):
        def state_dict(self) -> dict[str, Any]:
            return {"a": 1 // (rank - 2)}

    for op in (smt.save, smt.save_async, smt.load_into):
        text = rf"\[{op.__name__}.* ZeroDivisionError.*on rank 2"
        with pytest.raises(RuntimeError, match=text) as info:
            op(folder, {"x": Broken()})
        assert isinstance(info.value.__cause__, ZeroDivisionError) == (rank == 2)
    with pytest.raises(TypeError, match=r"\[save, 'x'\] cannot save a range.*on rank 1"):
        smt.save(folder, {"x": range(3) if rank == 1 else 0})
    average = DTensor.from_local(torch.ones(2), mesh_of("line"), [Partial("avg")])
    with pytest.raises(ValueError, match=r"\[save, 'x'\] cannot save Partial"):
        smt.save(folder, {"x": average})

    smt.save(folder, trained(sharded(Net(), "fsdp")) | {"meter": Meter(refused_on=3)})
    state = training(sharded(Net(1), "fsdp"))
    before = copy.deepcopy([state[name].state_dict() for name in ("optim", "scheduler")])
    for more, text in [
        ({"absent": torch.ones(1)} if rank == 1 else {}, "has no tensor 'absent'"),
        ({"meter": Meter(refused_on=None)}, r"'meter'\] the Meter refuses .* KeyError.*on rank 3"),
    ]:
        with pytest.raises(ValueError, match=text):
            smt.load_into(folder, target := state | more)
        assert target["step"] == 0
        assert_same([state[name].state_dict() for name in ("optim", "scheduler")], before)


def test_all_ranks_hear_of_a_failure_and_it_changes_no_value(tmp_path: Path) -> None:
    job().run(failures, tmp_path)


def series(folder: Path) -> None:
    assert smt.latest_checkpoint(folder) is None
    x = spread(torch.zeros(6, 5), mesh_of("three"), placements_of("S1"))
    for step in (8, 9, 10):
        x._local_tensor.fill_(step)
        smt.save_async(folder / f"step-{step}", {"x": x, "step": step}, keep_last=2)
    x._local_tensor.fill_(-1)
    assert smt.latest_checkpoint(folder) == str(folder / "step-10")
    assert sorted(path.name for path in folder.iterdir()) == ["step-10", "step-9"]
    smt.load_into(folder / "step-9", state := {"x": x, "step": 0})
    assert state["step"] == 9
    assert_holds(x, torch.full((6, 5), 9.0))
    smt.finish_saves()


def test_a_series_in_the_background(tmp_path: Path) -> None:
    job().run(series, tmp_path)
    smt.save_async(tmp_path / "step-11", {"x": torch.ones(1 << 22)})  # With no process group.
    assert smt.latest_checkpoint(tmp_path) == str(tmp_path / "step-11")


def wrappers(folder: Path) -> None:
    whole = torch.arange(24.0).view(8, 3)

    def make(x: Tensor) -> dict[str, Tensor]:
        shard = Wrapped(x.chunk(4)[dist.get_rank()].clone())
        return {"plain": Wrapped(x), "x": DTensor.from_local(shard, mesh_of("line"), [Shard(0)])}

    smt.save(folder, make(whole))
    smt.load_into(folder, state := make(0 * whole))
    assert state["plain"].inner.equal(whole) and stored(folder)["x"].equal(whole)
    assert state["x"]._local_tensor.inner.equal(whole.chunk(4)[dist.get_rank()])


def test_wrapper_subclasses(tmp_path: Path) -> None:
    job().run(wrappers, tmp_path)

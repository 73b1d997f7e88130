"""save, save_async and load_into on whole training states.

The oracles are runs that were never interrupted, safetensors' own reader, and DCP.
"""

import copy
import json
import math
import random
import sys
from collections import Counter, OrderedDict, namedtuple
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import stridemesh as sm
import stridemesh.torch as smt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

from jobs import SOURCE_DIR, succeed
from torch_ranks import assert_holds, job, mesh_of, placements_of, spread


def assert_same(found: Any, expected: Any) -> None:
    """Also in its types."""
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, Tensor):
        assert_close(found, expected, atol=0, rtol=0)
    elif isinstance(expected, dict):
        assert sorted(map(repr, found)) == sorted(map(repr, expected))
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected or repr(found) == repr(expected) == "nan"


def on_rank_0(function: Callable[[], object]) -> None:
    if dist.get_rank() == 0:
        function()
    dist.barrier()


def stored(folder: Path) -> dict[str, Tensor]:
    return load_file(folder / "model.safetensors")


class Net(nn.Module):
    """With tied weights, a buffer, a frozen parameter and one that gets no gradient."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, 4)
        self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.embed.weight
        self.spare = nn.Linear(4, 3, bias=False)
        self.down.bias.requires_grad_(False)
        self.register_buffer("scale", torch.rand(4))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.down(self.up(self.embed(tokens)).tanh()) * self.scale)


def sharded(model: nn.Module, how: str) -> nn.Module:
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    if how == "2d":
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model, mesh_of("square")["tp"], plan)
    meshes = {"fsdp": mesh_of("line"), "hsdp": mesh_of("square"), "2d": mesh_of("square")["dp"]}
    return fully_shard(model, mesh=meshes[how])


OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.05, foreach=False),
    "tensor lr": lambda groups: torch.optim.AdamW(groups, lr=torch.tensor(0.05), foreach=False),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9),
    "adafactor": lambda groups: torch.optim.Adafactor(groups, lr=0.05),
    "nadam": lambda groups: torch.optim.NAdam(groups, lr=0.05),
}


def training(model: nn.Module, kind: str = "adamw") -> dict[str, Any]:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = OPTIMIZERS[kind](groups)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    return {"model": model, "optim": optimizer, "scheduler": scheduler, "step": 0}


def train(state: dict[str, Any], until: int) -> list[float]:
    """All ranks take the same batches, so every layout has the same losses."""
    losses = []
    while state["step"] < until:
        tokens = (torch.arange(9) * (state["step"] + 2)) % 11
        loss = nn.functional.cross_entropy(state["model"](tokens[:-1]), tokens[1:])
        loss.backward()
        state["optim"].step()
        state["optim"].zero_grad()
        state["scheduler"].step()
        state["step"] += 1
        losses.append(loss.item())
    return losses


def assert_goes_on(state: dict[str, Any], kind: str = "adamw") -> None:
    """From step 2."""
    assert_close(train(state, 6), train(training(Net(), kind), 6)[2:], atol=1e-5, rtol=1e-5)


def trained(model: nn.Module, kind: str = "adamw") -> dict[str, Any]:
    train(state := training(model, kind), 2)
    return state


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


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_fresh_optimizer_goes_on(tmp_path: Path, kind: str) -> None:
    saved = trained(Net(), kind)
    smt.save(tmp_path, saved)
    state = training(Net(1), kind)
    assert list(smt.load_into(tmp_path, state)) == [[], []]
    assert_same(state["optim"].state_dict(), saved["optim"].state_dict())
    assert_same(state["scheduler"].state_dict(), saved["scheduler"].state_dict())
    assert_goes_on(state, kind)
    smt.load_into(tmp_path, state)  # And so does one that has state.
    assert_goes_on(state, kind)


def test_state_from_before_the_first_step_clears_an_optimizer(tmp_path: Path) -> None:
    smt.save(tmp_path, training(Net()))
    smt.load_into(tmp_path, state := trained(Net(1)))
    assert not state["optim"].state
    assert train(state, 3) == train(training(Net()), 3)


def test_optimizers_that_do_not_fit(tmp_path: Path) -> None:
    smt.save(tmp_path, trained(Net()))
    model = Net()
    with pytest.raises(ValueError, match=r"'optim'\] group 0 .* different groups.*weight_decay"):
        smt.load_into(tmp_path, {"model": model, "optim": torch.optim.AdamW(model.parameters())})
    with pytest.raises(ValueError, match=r"groups have \[6\] parameters, .* have \[4, 2\]"):
        smt.load_into(tmp_path, {"optim": torch.optim.AdamW(model.parameters())})
    with pytest.raises(ValueError, match="has no value 'other.param_groups'"):
        smt.load_into(tmp_path, {"other": torch.optim.AdamW(model.parameters())})
    model.new = nn.Parameter(torch.ones(2))
    state = training(model)
    with pytest.raises(ValueError, match="'optim.state.new'. the saved optimizer does not have"):
        smt.load_into(tmp_path, state)
    missing, _ = smt.load_into(tmp_path, state, strict=False)
    assert missing == ["model.new", "optim.state.new"]
    assert_goes_on(state)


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


def resume(folder: Path, before: str, after: str) -> None:
    saved = trained(sharded(Net(), before))
    handle = smt.save_async(folder, saved)
    train(saved, 3)
    handle.wait()
    on_meta = after != "ddp"
    with torch.device("meta" if on_meta else "cpu"):
        model = sharded(Net(1), after)
    assert list(smt.load_into(folder, state := training(model))) == [[], []]
    assert_goes_on(state)

    # The same checkpoint, through state dicts.
    state = training(sharded(Net(1), after))
    dicts = {name: state[name].state_dict() for name in ("model", "optim", "scheduler")}
    if after == "ddp":
        dicts["model"] = state["model"].module.state_dict()
    smt.load_into(folder, dicts)
    for name in ("optim", "scheduler"):
        state[name].load_state_dict(dicts[name])
    assert_goes_on(state | {"step": 2})


@pytest.mark.parametrize(("before", "after"), [("fsdp", "2d"), ("2d", "ddp"), ("ddp", "hsdp")])
def test_training_resumes_in_another_layout(tmp_path: Path, before: str, after: str) -> None:
    job().run(resume, tmp_path, before, after)
    expected, found = trained(Net()), stored(tmp_path)
    assert "model.head.weight" not in found
    for name, p in expected["model"].named_parameters():
        assert_close(found[f"model.{name}"], p.detach())
        for key, tensor in expected["optim"].state.get(p, {}).items():
            assert_close(found[f"optim.state.{name}.{key}"], tensor)


def numbered_state(folder: Path) -> None:
    def dicts(state: dict[str, Any]) -> dict[str, Any]:
        return {name: x.state_dict() if name != "step" else x for name, x in state.items()}

    smt.save(folder, dicts(trained(sharded(Net(), "fsdp"))))
    smt.load_into(folder, state := training(sharded(Net(1), "2d")))
    assert_goes_on(state)
    state = training(sharded(Net(1), "2d"))
    smt.load_into(folder, loaded := dicts(state))
    for name in ("optim", "scheduler"):
        state[name].load_state_dict(loaded[name])
    for p, own in state["optim"].state.items():
        assert own["exp_avg"].placements == p.placements
    assert_goes_on(state | {"step": loaded["step"]})


def test_optimizer_state_dicts_with_no_names(tmp_path: Path) -> None:
    job().run(numbered_state, tmp_path)


def from_dcp(folder: Path, form: str) -> None:
    saved = trained(sharded(Net(), "fsdp"))
    if form != "objects":
        options = StateDictOptions(flatten_optimizer_state_dict=form == "flat")
        dicts = get_state_dict(saved["model"], saved["optim"], options=options)
        saved |= dict(zip(("model", "optim"), dicts, strict=True))
    dcp.save(saved | {"odd": range(3), "note": {"a": (1, "b")}}, checkpoint_id=folder)
    with torch.device("meta"):
        model = sharded(Net(1), "2d")
    state = training(model) | {"note": None}
    smt.load_into(folder, state)
    assert state["note"] == {"a": (1, "b")}
    assert_goes_on(state)
    with pytest.raises(ValueError, match=r"\[load_into, 'odd'\] .*range"):
        smt.load_into(folder, {"odd": None})


@pytest.mark.parametrize("form", ["objects", "named", "flat"])
def test_dcp_folders(tmp_path: Path, form: str) -> None:
    job().run(from_dcp, tmp_path, form)


def wrapped_in_ddp(folder: Path) -> None:
    dcp.save(trained(sharded(Net(), "ddp")), checkpoint_id=folder)
    smt.load_into(folder, state := training(sharded(Net(1), "ddp")))
    assert_goes_on(state)


def test_dcp_folders_keep_the_prefix_of_ddp(tmp_path: Path) -> None:
    job().run(wrapped_in_ddp, tmp_path)


def test_a_file_of_torch_save(tmp_path: Path) -> None:
    saved = trained(Net())
    dicts = {name: x if name == "step" else x.state_dict() for name, x in saved.items()}
    torch.save(dicts | {"list": [{"a": torch.ones(1)}, 2]}, tmp_path / "last.pt")
    smt.load_into(tmp_path / "last.pt", state := training(Net(1)) | {"list": None})
    assert_same(state["list"], [{"a": torch.ones(1)}, 2])
    assert_same(state["scheduler"].state_dict(), dicts["scheduler"])
    assert_goes_on(state)


class AppState:
    """As in DCP's tutorial."""

    def __init__(self, model: nn.Module) -> None:
        self.parts = training(model)

    def state_dict(self) -> dict[str, Any]:
        model, optim = get_state_dict(self.parts["model"], self.parts["optim"])
        return {**self.parts, "model": model, "optim": optim}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model, optim = self.parts["model"], self.parts["optim"]
        set_state_dict(
            model, optim, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
        self.parts["step"] = state["step"]


def through_dcp_helpers(folder: Path) -> None:
    train((saved := AppState(sharded(Net(), "fsdp"))).parts, 2)
    smt.save(folder, {"app": saved})
    app = AppState(sharded(Net(1), "hsdp"))
    assert smt.load_into(folder, {"app": app}).missing_keys == ["app.optim.state.spare.weight"]
    assert_goes_on(app.parts)
    smt.load_into(folder, {"app": (state := training(sharded(Net(1), "2d")))})
    assert_goes_on(state)


def test_a_stateful_that_uses_get_state_dict(tmp_path: Path) -> None:
    job().run(through_dcp_helpers, tmp_path)


def stage(numbers: list[int], mesh: str | None, style: str, steps: int) -> dict[str, Any]:
    """Each layer trains by itself, at its own rate, with one optimizer for each kind of weight."""
    layers = {}
    for number in numbers:
        torch.manual_seed(number + 10 * steps)
        layers[f"layer{number}"] = layer = nn.Linear(3, 5)
        if mesh is not None:
            fully_shard(layer, mesh=mesh_of(mesh))
    optimizers = [
        make([{"params": [getattr(layers[f"layer{k}"], kind)], "lr": (k + 1) / 9} for k in numbers])
        for make, kind in [(torch.optim.Adam, "weight"), (torch.optim.RMSprop, "bias")]
    ]
    for _ in range(steps):
        sum(layer(torch.ones(3)).square().sum() for layer in layers.values()).backward()
        for optimizer in optimizers:
            optimizer.step()
    for group in (g for optimizer in optimizers for g in optimizer.param_groups if not steps):
        group["lr"] = 0.0
    modules = {"model": nn.ModuleDict(layers)} if style == "one name" else layers
    return {**modules, "optimizers": optimizers}


def pipeline(folder: Path, style: str) -> None:
    own = dist.get_rank() // 2
    mesh = ("left", "right")[own]
    smt.save(folder, stage([own], mesh, style, 2))
    for numbers, layout in [([1 - own], mesh), ([0, 1], None)]:
        state = stage(numbers, layout, style, 0)
        smt.load_into(folder, state)
        found, expected = (
            [optimizer.state_dict() for optimizer in side["optimizers"]]
            for side in (state, stage(numbers, None, style, 2))
        )
        found = tree_map_only(DTensor, DTensor.full_tensor, found)
        for mine, theirs in zip(found, expected, strict=True):
            assert mine["param_groups"] == theirs["param_groups"]
            assert_close(mine["state"], theirs["state"])


@pytest.mark.parametrize("style", ["one name", "own names"])
def test_pipeline_stages(tmp_path: Path, style: str) -> None:
    job().run(pipeline, tmp_path, style)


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


class Wrapped(Tensor):
    """As the weights of float8 training are."""

    inner: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner: Tensor) -> "Wrapped":
        self = Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["inner"], None

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls(op(*tree_map_only(cls, lambda x: x.inner, args), **kwargs or {}))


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


def test_an_export_has_the_names_of_the_plain_model(tmp_path: Path) -> None:
    model = Net()
    smt.save(tmp_path / "out", torch.compile(model, backend="eager"), dtype=torch.bfloat16)
    expected = {name: x.bfloat16() for name, x in model.state_dict().items()}
    del expected["head.weight"]
    assert_same(stored(tmp_path / "out"), expected)
    assert "values" not in sm.inspect(tmp_path / "out")


class Rotary(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("inv_freq", 0.5 ** torch.arange(4), persistent=False)


class Experts(nn.Module):
    """Its checkpoint has a tensor for each expert, and a vocabulary with no padding."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(8, 4), nn.Linear(4, 8, bias=False)
        self.head.weight = self.embed.weight
        self.gate_up = nn.Parameter(torch.empty(3, 8, 4))
        self.out = nn.Linear(4, 6, bias=False)
        self.rotary = Rotary()

    def _init_weights(self, module: nn.Module) -> None:
        for p in module.parameters():
            nn.init.normal_(p)
        if isinstance(module, Rotary):
            module.inv_freq.copy_(Rotary().inv_freq)


def to_hub_names(state: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    yield "model.embed.weight", state["embed.weight"][:7]
    yield "model.out.weight", state["out.weight"]
    for number, expert in enumerate(state["gate_up"]):
        for kind, rows in zip(("gate", "up"), expert.chunk(2), strict=True):
            yield f"model.experts.{number}.{kind}.weight", rows


def hub_model(folder: Path, how: str) -> None:
    torch.manual_seed(0)
    whole = {"embed.weight": torch.randn(8, 4), "gate_up": torch.randn(3, 8, 4).round()}
    whole["embed.weight"][7] = 0
    whole |= {"out.weight": torch.randn(6, 4).round(), "head.weight": whole["embed.weight"]}
    plain = {name: x.clone() for name, x in to_hub_names(whole)}
    files, scales = dict(plain), torch.tensor([[0.5, 2.0], [4.0, 0.25]])
    for name, block in [("model.experts.1.up.weight", (2, 2)), ("model.out.weight", (6, 4))]:
        own = scales if block == (2, 2) else scales[:1, :1].clone()
        files[name] = (files[name] / own.kron(torch.ones(block))).to(torch.float8_e4m3fn)
        files[f"{name}_scale_inv"] = own
    on_rank_0(lambda: save_file(files, folder / "model.safetensors"))

    with torch.device("meta"):
        model = Experts()
    if how == "fsdp":
        fully_shard(model, mesh=mesh_of("line"), shard_placement_fn=lambda p: Shard(p.ndim // 3))
    else:
        parallelize_module(model, mesh_of("line"), {"out": RowwiseParallel()})
    parameters = list(model.parameters())
    with pytest.raises(ValueError, match="has no tensor"):
        smt.load_into(folder, model)
    assert all(p.is_meta for p in parameters)
    assert list(smt.load_into(folder, model, rename=to_hub_names)) == [[], []]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert all(isinstance(p, nn.Parameter) and p.requires_grad for p in parameters)
    assert model.head.weight is model.embed.weight
    assert model.rotary.inv_freq.equal(Rotary().inv_freq)
    found = tree_map_only(DTensor, DTensor.full_tensor, dict(model.state_dict()))
    assert_same(found, whole)
    smt.save(folder / "again", model, rename=to_hub_names)
    assert_same(stored(folder / "again"), plain)


@pytest.mark.parametrize("how", ["fsdp", "tp"])
def test_a_model_on_the_meta_device_with_other_names_and_fp8(tmp_path: Path, how: str) -> None:
    job().run(hub_model, tmp_path, how)


def test_nothing_on_the_meta_device_is_left_uninitialized(tmp_path: Path) -> None:
    smt.save(tmp_path, {"old": torch.ones(2, 2)})
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2), Rotary())
    options = {"rename": {"0.weight": "old"}, "strict": False}
    for reset in (None, lambda self: self.inv_freq[:3].fill_(1)):
        model[1].__class__ = type("Rotary", (Rotary,), {"reset_parameters": reset} if reset else {})
        with pytest.raises(ValueError, match="the buffer '1.inv_freq' is on the meta device"):
            smt.load_into(tmp_path, model, **options)
    type(model[1]).reset_parameters = lambda self: self.inv_freq.fill_(3)
    assert smt.load_into(tmp_path, model, **options).missing_keys == ["0.bias"]
    assert model[0].weight.equal(torch.ones(2, 2)) and model[0].bias.is_meta
    assert model[1].inv_freq.tolist() == [3] * 4

    smt.save(tmp_path, Net())
    with torch.device("meta"):
        state = Net().state_dict()
    smt.load_into(tmp_path, state)
    assert_same(state, Net().state_dict())
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()


class Engine(nn.Module):
    """One rank's part of a fused weight."""

    def __init__(self) -> None:
        super().__init__()
        self.qk = nn.Parameter(torch.zeros(4, 3, dtype=torch.bfloat16))
        self.adapter = nn.Parameter(torch.ones(2))

    def load_weights(self, weights: list[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            if name in ("q", "k"):
                rows = self.qk.data.narrow(0, 2 * "qk".index(name), 2)
                rows.copy_(weight.chunk(4)[dist.get_rank()])


def engine_from_disk(folder: Path) -> None:
    q = torch.arange(24.0).view(8, 3)
    on_rank_0(lambda: save_file({"q": q, "k": -q, "v": q + 1}, folder / "model.safetensors"))
    engine = Engine()
    with pytest.raises(ValueError, match=r"\[load_into\] load_weights would not write .*'adapter'"):
        smt.load_into(folder, load_weights=engine.load_weights)
    skipped = smt.load_into(folder, load_weights=engine.load_weights, keep=["adapter"])
    rows = q.chunk(4)[dist.get_rank()]
    assert engine.qk.equal(torch.cat([rows, -rows]).bfloat16())
    assert skipped.unexpected_keys == ["v"]


def test_an_engines_own_loader(tmp_path: Path) -> None:
    job().run(engine_from_disk, tmp_path)


def test_the_example_resumes_a_killed_job_on_fewer_ranks() -> None:
    example = SOURCE_DIR / "examples/checkpoints/run.py"
    lines = succeed(sys.executable, example, "--tiny", "--steps", "6", PYTHONDONTWRITEBYTECODE="1")
    rows = [json.loads(f"[{','.join(line.split())}]") for line in lines.splitlines()[2:-1]]
    assert [row[0] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert rows[-1][1] < rows[0][1]
    assert_close([row[-1] for row in rows], [row[1] for row in rows], atol=1e-4, rtol=0)

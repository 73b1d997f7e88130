"""Training goes on from a checkpoint.

The oracles are runs that were never interrupted, safetensors' own reader, and DCP.
"""

import json
import sys
from pathlib import Path
from typing import Any

import pytest
import stridemesh.torch as smt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from jobs import SOURCE_DIR, succeed
from torch_ranks import job, mesh_of
from torch_training import (
    OPTIMIZERS,
    Net,
    assert_goes_on,
    assert_same,
    sharded,
    stored,
    train,
    trained,
    training,
)


def test_an_optimizer_of_another_kind_is_refused(tmp_path: Path) -> None:
    model = nn.Linear(2, 2)
    adam, sgd = torch.optim.AdamW(model.parameters()), torch.optim.SGD(model.parameters(), 0.5)
    for saved, other, option in [(adam, sgd, "momentum"), (sgd, adam, "betas")]:
        smt.save(tmp_path, {"model": model, "optim": saved})
        before = other.state_dict()
        with pytest.raises(ValueError, match=f"'optim' has the option '{option}'.*another kind"):
            smt.load_into(tmp_path, {"model": model, "optim": other})
        assert other.state_dict() == before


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


def test_the_example_resumes_a_killed_job_on_fewer_ranks() -> None:
    example = SOURCE_DIR / "examples/checkpoints/run.py"
    lines = succeed(sys.executable, example, "--tiny", "--steps", "6", PYTHONDONTWRITEBYTECODE="1")
    rows = [json.loads(f"[{','.join(line.split())}]") for line in lines.splitlines()[2:-1]]
    assert [row[0] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert rows[-1][1] < rows[0][1]
    assert_close([row[-1] for row in rows], [row[1] for row in rows], atol=1e-4, rtol=0)

"""A model's weights alone: exports, other names, the meta device and an engine's own loader."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import stridemesh as sm
import stridemesh.torch as smt
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

from torch_ranks import job, mesh_of
from torch_training import Net, assert_same, stored


def on_rank_0(function: Callable[[], object]) -> None:
    if dist.get_rank() == 0:
        function()
    dist.barrier()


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

"""Memory that PyTorch frees, moves or counts the writes to, under tensors of stridemesh."""

import copy
from collections.abc import Callable

import numpy as np
import pytest
import stridemesh as sm
import stridemesh.torch as smt
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torch_ranks import assert_holds, job, mesh_of, spread

INPLACE = "modified by an inplace operation"


def move(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Offloads and reloads. The result takes up the old memory."""
    storage, kept = tensor.untyped_storage(), tensor.detach().clone()
    size = storage.nbytes()
    storage.resize_(0)
    others = [torch.zeros(size, dtype=torch.uint8) for _ in range(16)]
    storage.resize_(size)
    tensor.data.copy_(kept)
    return others


def test_ops_follow_a_storage_that_has_moved() -> None:
    tensor = torch.arange(4096.0)[1024:]
    x = sm.from_dlpack(tensor)
    view, sparse = x[::-1][:3], sm.SelectedRows([1, 0], x[:2], 2)
    assert x.tolist() == np.array(x).tolist() == tensor.tolist() and "1024." in repr(x)
    others = move(tensor)
    assert sparse.to_dense().tolist() == [1025, 1024]
    others += move(tensor)
    view += 1
    assert tensor[-4:].tolist() == [4092, 4094, 4095, 4096]
    assert not any(other.any() for other in others)


def test_freed_memory_is_refused_until_it_is_back() -> None:
    flat = torch.ones(64)
    x = sm.from_dlpack(flat[8:16])
    sparse = sm.SelectedRows([0], x[:1], 1)
    flat.untyped_storage().resize_(15 * 4)
    for use in [
        lambda: x + 1,
        lambda: x.fill_(0),
        lambda: x.real,
        lambda: sm.cat([sm.zeros(1), x]),
        lambda: sm.from_dlpack(flat),
        lambda: sm.add(flat, 1),
        lambda: np.from_dlpack(x),
        lambda: sm.prepare_data([sparse], sm.ArgNeeds(dtype="int8")),
        lambda: copy.deepcopy(x),
        sparse.to_dense,
        x.numpy,
    ]:
        with pytest.raises(ValueError, match="PyTorch has freed the memory"):
            use()
    assert (x.shape, len(x)) == ((8,), 8) and "freed" in repr(x)
    flat.untyped_storage().resize_(64 * 4)
    flat.fill_(2)
    assert x.sum().item() == 16


def test_an_array_on_pytorchs_memory_keeps_it_in_place() -> None:
    tensor = torch.ones(4)
    array = sm.from_dlpack(tensor).numpy()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert np.shares_memory(array, tensor.numpy())


def test_a_parameter_that_got_other_memory_is_refused() -> None:
    layer, flat = nn.Linear(2, 2), torch.zeros(8)
    layer.bias.data = flat[:2]
    handles = [sm.from_dlpack(layer.weight)[0], sm.from_dlpack(layer.bias)]
    layer.to(torch.float32)
    handles[0].zero_()
    layer.weight.data, layer.bias.data = layer.weight.data.double(), flat[2:4]
    for x in handles:
        with pytest.raises(ValueError, match="other memory"):
            x.sum()


WRITES: list[Callable[[torch.Tensor], object]] = [
    lambda w: sm.from_dlpack(w).fill_(0),
    lambda w: sm.from_dlpack(w)[::-1].__iadd__(1),
    lambda w: sm.from_dlpack(w).index_put_([0], 5),
    lambda w: sm.exp([1.0, 2.0], out=w),
    lambda w: sm.copy_many_([w], [[1.0, 2.0]]),
    lambda w: sm.sparse_add_(w, sm.SelectedRows([0], np.float32([1]), 2)),
    lambda w: sm.from_local(w, sm.ProcessMesh(sm.init(device="cpu"), 1), "S0").mul_(2),
]


def test_autograd_hears_of_writes_and_only_of_writes() -> None:
    w = torch.full((2,), 3.0, requires_grad=True)
    loss = (w * w).sum()
    assert (sm.from_dlpack(w) + 1).tolist() == [4, 4]
    loss.backward()
    for write in WRITES:
        loss = (w * w).sum()
        write(w)
        with pytest.raises(RuntimeError, match=INPLACE):
            loss.backward()
    with torch.inference_mode():
        assert sm.from_dlpack(torch.ones(2)).add_(1).tolist() == [2, 2]


def test_a_copy_of_pytorchs_memory_is_over_before_pytorch_can_free_it() -> None:
    def body(ctx: sm.Context) -> list[float]:
        shard = torch.full((1 << 16,), ctx.rank + 1.0)
        handle = sm.from_local(shard, sm.ProcessMesh(ctx, 2), "S0").reshard_async("R")
        received = ctx.stats().bytes_received
        shard.fill_(-1).untyped_storage().resize_(0)
        return [received, handle.wait().sum().item()]

    assert sm.run_threads(2, body) == [[4 << 16, 3 << 16]] * 2


def test_a_copy_in_place_of_a_view_is_refused_after_pytorchs_write() -> None:
    def body(ctx: sm.Context) -> None:
        shard = torch.ones(3 - ctx.rank, 3)
        copied = sm.from_local(shard, sm.ProcessMesh(ctx, 2), "S0").reshape(3, 5)
        assert copied.is_read_only and copied.sum().item() == 15
        shard += 1
        assert copied.shape == (3, 5)
        with pytest.raises(ValueError, match="written since"):
            copied[1:].sum()

    sm.run_threads(2, body)


def rows(reference: torch.Tensor) -> DTensor:
    return spread(reference, mesh_of("line"), [Shard(0)])


def dtensors_that_move() -> None:
    tensor = rows(torch.ones(1 << 12))
    x = smt.from_dtensor(tensor)
    back = smt.to_dtensor(x)
    others = move(tensor.to_local())
    x.fill_(7)
    back += 1
    assert_holds(tensor, torch.full((1 << 12,), 8.0))
    assert not any(other.any() for other in others)

    target = torch.zeros(1 << 12)
    if dist.get_rank() == 2:
        tensor.to_local().untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"'w'.*has freed.*on rank 2"):
        smt.copy_state_dict_({"w": target}, {"w": tensor})
    with pytest.raises(ValueError, match="has freed" if dist.get_rank() == 2 else "rank 2"):
        smt.from_dtensor(tensor)

    layer = fully_shard(nn.Linear(4, 2), mesh=mesh_of("line"))  # Two ranks have no rows.
    x = smt.from_dtensor(layer.weight)
    layer.weight.to_local().untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has freed"):
        x.reshard("R")

    layer = fully_shard(nn.Linear(4, 8), mesh=mesh_of("line"))
    x = smt.from_dtensor(layer.weight)
    layer.to(torch.bfloat16)
    with pytest.raises(ValueError, match="other memory"):
        x.zero_()
    smt.from_dtensor(layer.weight).fill_(2)
    assert_holds(layer.weight, torch.full((8, 4), 2.0, dtype=torch.bfloat16))


def writes_to_dtensors() -> None:
    given = rows(torch.ones(8)).requires_grad_()
    made = sm.ones((8,), smt.from_dtensor(given).mesh, "S0")
    for x, tensor in [(smt.from_dtensor(given), given), (made, smt.to_dtensor(made))]:
        with torch.no_grad():
            shard = tensor.to_local()
        weight = nn.Parameter(tensor)
        losses = [(weight * weight).sum(), (shard * torch.ones(2, requires_grad=True)).sum()]
        x[::2] = 0
        for loss in losses:
            with pytest.raises(RuntimeError, match=INPLACE):
                loss.backward()

    with torch.no_grad():
        shard = given.to_local()
    for written in (made, shard):
        loss = smt.apply(lambda x: x * x * made, given).sum()
        written.add_(1)
        with pytest.raises(RuntimeError, match="has been written since"):
            loss.backward()
    with torch.inference_mode():
        assert_holds(smt.apply(lambda x: x[:] + 1, rows(torch.ones(8))), torch.full((8,), 2.0))


class Mixer(nn.Module):
    def __init__(self, weight: torch.Tensor, uses_apply: bool) -> None:
        super().__init__()
        self.weight, self.uses_apply = nn.Parameter(weight.clone()), uses_apply

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.uses_apply:
            return torch.tanh(x @ self.weight)
        inputs = [DTensor.from_local(t, mesh_of("line"), [Replicate()]) for t in (x, self.weight)]
        return smt.apply(lambda x, w: sm.tanh(x @ w), *inputs).to_local()


def apply_under_fsdp() -> None:
    """FSDP frees each weight after its forward pass, and gathers it again at another address."""
    torch.manual_seed(1)
    weights, x = torch.randn(3, 8, 8) / 3, torch.randn(2, 8)
    plain, own = (nn.Sequential(*(Mixer(w, on) for w in weights)) for on in (False, True))
    for layer in [*own, own]:
        fully_shard(layer, mesh=mesh_of("line"))
    for net in (plain, own, plain, own):
        net(x).square().sum().backward()
    for got, wanted in zip(own, plain, strict=True):
        assert_holds(got.weight.grad, wanted.weight.grad)


def fsdp_over_tensor_parallelism() -> None:
    square = mesh_of("square")
    for style, shape in [
        (ColwiseParallel, (8, 2)),
        (ColwiseParallel, (7, 2)),
        (ColwiseParallel, (1, 2)),
        (RowwiseParallel, (4, 1)),
    ]:
        torch.manual_seed(2)
        layer = nn.Linear(*shape[::-1], bias=False)
        reference, out = layer.weight.detach().clone(), torch.zeros(shape)
        fully_shard(parallelize_module(layer, square["tp"], style()), mesh=square["dp"])
        smt.copy_state_dict_({"weight": out}, layer.state_dict())
        assert torch.equal(out, reference)
        back = smt.to_dtensor(smt.from_dtensor(layer.weight))
        assert back.placements == layer.weight.placements
        back.to_local().fill_(3)
        assert bool((layer.weight.to_local() == 3).all())


@pytest.mark.parametrize(
    "check",
    [dtensors_that_move, writes_to_dtensors, apply_under_fsdp, fsdp_over_tensor_parallelism],
)
def test_on_four_ranks(check: Callable[[], None]) -> None:
    job().run(check)

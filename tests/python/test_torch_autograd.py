"""stridemesh.torch.apply() against PyTorch's autograd on whole tensors."""

import functools

import numpy as np
import pytest
import stridemesh as sm
import stridemesh.torch as smt
import torch
from hypothesis import given, settings
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.checkpoint import checkpoint

from torch_programs import OWN, STEPS, TORCH, Program, programs
from torch_ranks import assert_holds, job, mesh_of, placements_of, spread


def leaf(whole: torch.Tensor, placements: str = "S0", mesh: str = "line") -> DTensor:
    return spread(whole, mesh_of(mesh), placements_of(placements)).requires_grad_()


def numbers(*shape: int) -> torch.Tensor:
    return torch.arange(float(np.prod(shape)), dtype=torch.float64).reshape(shape)


def check_program(program: Program) -> bool:
    mesh, wholes = mesh_of(program.mesh), program.values()
    inputs = [
        spread(whole, mesh, placements_of(placements)).requires_grad_(needs_grad)
        for whole, (_, placements, needs_grad) in zip(wholes, program.inputs, strict=True)
    ]
    try:
        result = smt.apply(functools.partial(program.run, OWN), *inputs)
    except ValueError as error:
        if "read-only" not in str(error):  # A step on a striped dim cannot be written through.
            raise
        return False
    expected = program.run(TORCH, *wholes)
    seed = torch.cos(numbers(*expected.shape))
    expected.backward(seed)
    result.backward(spread(seed, mesh, placements_of(program.seed_placements)))

    assert_holds(result, expected.detach())
    for tensor, whole in zip(inputs, wholes, strict=True):
        assert (tensor.grad is None) == (whole.grad is None)
        if whole.grad is not None:
            wanted = tuple(Replicate() if p.is_partial() else p for p in tensor.placements)
            assert (tensor.grad.device_mesh, tensor.grad.placements) == (mesh, wanted)
            assert_holds(tensor.grad, whole.grad)
    return True


@pytest.mark.parametrize("step", STEPS)
def test_gradients_are_those_of_pytorch(step: str) -> None:
    ran = []

    @settings(max_examples=max(settings().max_examples // 16, 4), deadline=None)
    @given(programs(step))
    def check(program: Program) -> None:
        ran.append(all(job().run(check_program, program)))

    check()
    assert sum(ran) > len(ran) // 2


def traffic_of_a_training_step() -> None:
    random = torch.Generator().manual_seed(0)
    shapes = [(16, 8), (8, 64), (64, 8)]
    wholes = [
        torch.randn(s, generator=random, dtype=torch.float64, requires_grad=True) for s in shapes
    ]
    x, up, down = (leaf(w, p) for w, p in zip(wholes, ["R", "S1", "S0"], strict=True))
    x.requires_grad_(False)
    ctx = smt.context()

    ctx.reset_stats()
    y = smt.apply(lambda x, up, down: sm.gelu(x @ up) @ down, x, up, down)
    y.backward(spread(torch.ones(16, 8, dtype=torch.float64), mesh_of("line"), [Replicate()]))
    assert y.placements[0].is_partial()
    assert ctx.stats().bytes_received == 0
    (torch.nn.functional.gelu(wholes[0] @ wholes[1]) @ wholes[2]).sum().backward()
    assert_holds(up.grad, wholes[1].grad)
    assert_holds(down.grad, wholes[2].grad)

    rows = leaf(numbers(8, 8))
    ctx.reset_stats()
    columns = smt.apply(lambda x: x.reshard([sm.Shard(1)]), rows)
    columns.backward(columns.detach())
    assert ctx.stats().bytes_received == 2 * (8 * 2 - 2 * 2) * 8
    assert_holds(rows.grad, numbers(8, 8))


def test_only_what_is_missing_moves_in_both_passes() -> None:
    job().run(traffic_of_a_training_step)


def among_torch_ops() -> None:
    whole = numbers(8, 4).requires_grad_()
    x = leaf(whole, "S0,S1", "square")

    def inside(inputs: dict[str, sm.DistTensor], scale: float) -> tuple[object, ...]:
        y = inputs["x"]
        rows = sm.stack(row * scale for row in y[:2])
        rows = sm.cat({"rows": rows}.values())
        return y.T.to(sm.float32), {"rows": rows, "largest": y.argmax()}, "text"

    turned, more, text = smt.apply(inside, {"x": x * 2}, 3.0)
    (turned.mean().double() + more["rows"].sum()).full_tensor().backward()
    ((whole * 2).mean() + (whole[:2] * 6).sum()).backward()
    assert_holds(x.grad, whole.grad)
    assert (text, more["largest"].requires_grad) == ("text", False)

    x.grad = None
    mean = smt.apply(lambda mean: mean * mean, x.mean())  # Partial("avg")
    mean.full_tensor().backward()
    assert_holds(x.grad, torch.full_like(whole, 2 * 15.5 / 32))

    x.grad = None
    y = checkpoint(lambda x: smt.apply(lambda x: x[::-1] * x[::-1], x), x, use_reentrant=False)
    y.sum().backward()
    assert_holds(x.grad, 2 * whole.detach())


def test_it_composes_with_dtensor_ops_and_checkpointing() -> None:
    job().run(among_torch_ops)


def between_meshes_and_dtypes() -> None:
    x, right = leaf(numbers(5, 3), "S0", "left"), smt.from_dtensor(leaf(numbers(2), "S0", "right"))
    y = smt.apply(lambda x: x.reshard([sm.Shard(1)], right.mesh) * numbers(3), x)
    assert y.device_mesh == mesh_of("right")
    y.backward(spread(numbers(5, 3), mesh_of("right"), y.placements))
    assert_holds(x.grad, numbers(5, 3) * numbers(3))

    pairs = leaf(numbers(6, 2), "S0")
    parts = smt.apply(
        lambda x: sm.as_complex(x).imag + 2 * sm.as_real(sm.as_complex(x))[:, 0], pairs
    )
    parts.sum().backward()
    assert_holds(pairs.grad, torch.tensor([2.0, 1.0], dtype=torch.float64).expand(6, 2))

    whole = leaf(numbers(5), "R")
    smt.apply(lambda x: x.as_strided((3, 3), (1, 1)).mT, whole).sum().backward()
    assert_holds(whole.grad, torch.tensor([1.0, 2, 3, 2, 1], dtype=torch.float64))


def test_gradients_cross_meshes_and_complex_views() -> None:
    job().run(between_meshes_and_dtypes)


def refusals() -> None:
    x = leaf(numbers(8, 2))
    for name, fn in {
        "amax": lambda x: x.amax(),
        "__pow__": lambda x: x**2,
        "add_": lambda x: x.clone().add_(1),
        "__iadd__": lambda x: x.clone().__iadd__(1),
        "exp_out": lambda x: sm.exp(x, out=x.clone()),
        "gather": lambda x: x.gather(),
        "local": lambda x: x.local(),
        "copy_many_": lambda x: sm.copy_many_([x.clone()], [x]),
        "another dtype": lambda x: x.view(sm.float32),
        "complex": lambda x: x * 1j,
    }.items():
        with pytest.raises(NotImplementedError, match=f"{name}.*no gradient|no gradient.*{name}"):
            smt.apply(fn, x)
    with pytest.raises(ValueError, match="would change an input"):
        smt.apply(lambda x: x.fill_(0), x)
    with pytest.raises(TypeError, match="pass it to apply"):
        smt.apply(lambda x: x * torch.ones(2, requires_grad=True), x)
    with pytest.raises(IndexError):
        smt.apply(lambda x: x[[8]], x)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(smt.apply(sm.exp, x).sum(), x, create_graph=True)

    def through_a_view(x: sm.DistTensor) -> sm.DistTensor:
        y = sm.zeros(x.shape, x.mesh, x.placements, dtype=x.dtype)
        y[:4][0] = x[0]
        return y

    with pytest.raises(NotImplementedError, match="another view"):
        smt.apply(through_a_view, x)

    def with_a_constant(x: sm.DistTensor) -> sm.DistTensor:
        with torch.no_grad():
            largest = x.amax()
        return x * largest * (x > 7)

    smt.apply(with_a_constant, x).sum().backward()
    assert_holds(x.grad, 15 * (numbers(8, 2) > 7).double())
    assert smt.apply(lambda x: x.amax(0), x.detach()).full_tensor().tolist() == [14, 15]


def test_what_has_no_gradient_is_refused() -> None:
    job().run(refusals)


def writes_after_the_forward_pass() -> None:
    def overwrites(x: sm.DistTensor) -> sm.DistTensor:
        y = x.clone()
        z = y.exp()
        y[0] = 0
        return z

    x = leaf(numbers(8))
    results = [smt.apply(overwrites, x)]
    kept, result = smt.apply(lambda x: (y := x + 1, y * y), x)
    kept.add_(1)
    changed = leaf(numbers(8))
    results += [result, smt.apply(sm.exp, changed)]
    with torch.no_grad():
        smt.apply(lambda x: x.fill_(0), changed)
    for result in results:
        with pytest.raises(RuntimeError, match="has been written since"):
            result.sum().backward()

    smt.apply(lambda x: x[:], x).mul_(0)
    assert_holds(x, numbers(8))


def test_a_write_never_gives_a_wrong_gradient() -> None:
    job().run(writes_after_the_forward_pass)

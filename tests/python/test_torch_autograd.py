"""stridemesh.torch.apply() against PyTorch's autograd on unsharded tensors."""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import stridemesh as sm
import stridemesh.torch as smt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.checkpoint import checkpoint

from torch_programs import OWN, STEPS, TORCH, Program, programs
from torch_ranks import assert_holds, job, mesh_of, placements_of, spread


def leaf(reference: torch.Tensor, placements: str = "S0", mesh: str = "line") -> DTensor:
    return spread(reference, mesh_of(mesh), placements_of(placements)).requires_grad_()


def numbers(*shape: int) -> torch.Tensor:
    return torch.arange(float(np.prod(shape)), dtype=torch.float64).reshape(shape)


def check_program(program: Program) -> bool:
    mesh, references = mesh_of(program.mesh), program.values()
    inputs = [
        spread(reference, mesh, placements_of(placements)).requires_grad_(needs_grad)
        for reference, (_, placements, needs_grad) in zip(references, program.inputs, strict=True)
    ]
    try:
        result = smt.apply(functools.partial(program.run, OWN), *inputs)
    except ValueError as error:
        if "read-only" not in str(error):  # A step on a striped dim cannot be written through.
            raise
        return False
    expected = program.run(TORCH, *references)
    seed = torch.cos(numbers(*expected.shape))
    expected.backward(seed)
    result.backward(spread(seed, mesh, placements_of(program.seed_placements)))

    assert_holds(result, expected.detach())
    for tensor, reference in zip(inputs, references, strict=True):
        assert (tensor.grad is None) == (reference.grad is None)
        if reference.grad is not None:
            wanted = tuple(Replicate() if p.is_partial() else p for p in tensor.placements)
            assert (tensor.grad.device_mesh, tensor.grad.placements) == (mesh, wanted)
            assert_holds(tensor.grad, reference.grad)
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
    references = [
        torch.randn(s, generator=random, dtype=torch.float64, requires_grad=True) for s in shapes
    ]
    x, up, down = (leaf(w, p) for w, p in zip(references, ["R", "S1", "S0"], strict=True))
    x.requires_grad_(False)
    ctx = smt.context()

    ctx.reset_stats()
    y = smt.apply(lambda x, up, down: sm.gelu(x @ up) @ down, x, up, down)
    y.backward(spread(torch.ones(16, 8, dtype=torch.float64), mesh_of("line"), [Replicate()]))
    assert y.placements[0].is_partial()
    assert ctx.stats().bytes_received == 0
    (torch.nn.functional.gelu(references[0] @ references[1]) @ references[2]).sum().backward()
    assert_holds(up.grad, references[1].grad)
    assert_holds(down.grad, references[2].grad)

    rows = leaf(numbers(8, 8))
    ctx.reset_stats()
    columns = smt.apply(lambda x: x.reshard([sm.Shard(1)]), rows)
    columns.backward(columns.detach())
    assert ctx.stats().bytes_received == 2 * (8 * 2 - 2 * 2) * 8
    assert_holds(rows.grad, numbers(8, 8))


def test_only_what_is_missing_moves_in_both_passes() -> None:
    job().run(traffic_of_a_training_step)


def among_torch_ops() -> None:
    reference = numbers(8, 4).requires_grad_()
    x = leaf(reference, "S0,S1", "square")

    def inside(inputs: dict[str, sm.DistTensor], scale: float) -> tuple[object, ...]:
        y = inputs["x"]
        rows = sm.stack(row * scale for row in y[:2])
        rows = sm.cat({"rows": rows}.values())
        return y.T.to(sm.float32), {"rows": rows, "largest": y.argmax()}, "text"

    turned, more, text = smt.apply(inside, {"x": x * 2}, 3.0)
    (turned.mean().double() + more["rows"].sum()).full_tensor().backward()
    ((reference * 2).mean() + (reference[:2] * 6).sum()).backward()
    assert_holds(x.grad, reference.grad)
    assert (text, more["largest"].requires_grad) == ("text", False)

    x.grad = None
    mean = smt.apply(lambda mean: mean * mean, x.mean())  # Partial("avg")
    mean.full_tensor().backward()
    assert_holds(x.grad, torch.full_like(reference, 2 * 15.5 / 32))

    x.grad = None
    y = checkpoint(lambda x: smt.apply(lambda x: x[::-1] * x[::-1], x), x, use_reentrant=False)
    y.sum().backward()
    assert_holds(x.grad, 2 * reference.detach())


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

    reference = leaf(numbers(5), "R")
    smt.apply(lambda x: x.as_strided((3, 3), (1, 1)).mT, reference).sum().backward()
    assert_holds(reference.grad, torch.tensor([1.0, 2, 3, 2, 1], dtype=torch.float64))


def test_gradients_cross_meshes_and_complex_views() -> None:
    job().run(between_meshes_and_dtypes)


def check_against(own: Callable[..., Any], plain: Callable[..., Any], *specs: Any) -> None:
    """Each spec is a shape and placements."""
    torch.manual_seed(0)
    references = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape, _ in specs]
    inputs = [leaf(reference, spec[1]) for reference, spec in zip(references, specs, strict=True)]
    result, expected = own(*inputs), plain(*references)
    assert_holds(result, expected.detach())
    seed = torch.cos(numbers(*expected.shape))
    result.backward(spread(seed, result.device_mesh, [Replicate()]))
    expected.backward(seed)
    for tensor, reference in zip(inputs, references, strict=True):
        assert_holds(tensor.grad, reference.grad)


@sm.custom_op("ij,j->ij")
def scaled_square(x: sm.DenseTensor, weight: sm.DenseTensor) -> np.ndarray:
    return x.numpy() ** 2 * weight.numpy()


scaled_square.gradient(lambda dout, x, weight: (2 * dout * x * weight, dout * x * x))


def more_ops() -> None:
    def through_a_view(x: Any) -> Any:
        y = x * 2
        rows = y[:4]
        rows[0] = x[7] * x[6]
        return y * rows[0]

    def copied(x: sm.DistTensor) -> sm.DistTensor:
        y = x.detach().clone()
        sm.copy_many_([y], [x])
        return y

    for fn in [
        lambda x: x * x.amax(0),
        lambda x: x**2,
        lambda x: x.clone().zero_(),
        lambda x: x.clone().add_(1).mul_(x),
        lambda x: (x * 1j).exp().real,
        lambda x: x[3] * x[3],  # Only one rank has something to save.
        through_a_view,
    ]:
        check_against(functools.partial(smt.apply, fn), fn, ((8, 2), "S0"))
    ids = [1, 6, 1]
    for own, plain in [
        (functools.partial(smt.apply, copied), torch.clone),
        (lambda x: smt.apply(lambda x: sm.exp(x, out=x.clone()), x), torch.exp),
        (lambda x: smt.apply(lambda x: x.gather().exp() * x, x), lambda x: x.exp() * x),
        (lambda x: smt.apply(lambda x: sm.embedding(x, ids, sparse=True), x), lambda x: x[ids]),
        (lambda x: smt.apply(lambda a, b: a * b[::-1], x, x), lambda x: x * x.flip(0)),
        (
            lambda x: smt.apply(lambda x: x[:, 1:] * x[:, :2], x[:, :1].expand(8, 3)),
            lambda x: x[:, :1].expand(8, 2) ** 2,
        ),
    ]:
        check_against(own, plain, ((8, 2), "S0"))
    own = functools.partial(smt.apply, scaled_square)
    check_against(own, lambda x, w: x * x * w, ((6, 2), "S0"), ((2,), "R"))


def separate_and_repeated_passes() -> None:
    x, y = leaf(numbers(8)), leaf(numbers(8))
    first, second = smt.apply(lambda x, y: (x * x, y * y), x, y * y)
    first.sum().backward(retain_graph=True)
    first.sum().backward()
    assert y.grad is None
    second.sum().backward()
    assert_holds(x.grad, 4 * numbers(8))
    assert_holds(y.grad, 4 * numbers(8) ** 3)
    with pytest.raises(RuntimeError, match="a second time"):
        first.sum().backward()


def layer(x: DTensor, w: DTensor) -> DTensor:
    return smt.apply(lambda x, w: sm.tanh(x @ w)[::-1] * sm.exp(x[1]), x, w)


def check_layer(own: Callable[..., DTensor]) -> None:
    def plain(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.tanh(x @ w).flip(0) * x[1].exp()

    check_against(own, plain, ((3, 4), "S0"), ((4, 4), "R"))


def under_checkpointing() -> None:
    for reentrant in (False, True):
        check_layer(functools.partial(checkpoint, layer, use_reentrant=reentrant))

    def block(x: DTensor) -> DTensor:
        hidden = x * 2
        memory.append(weakref.ref(hidden._local_tensor.untyped_storage()))
        return smt.apply(lambda h: h * h, hidden)

    for reentrant in (None, False, True):
        memory: list[Any] = []
        x = leaf(numbers(8))
        y = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        gc.collect(1)
        assert (memory[0]() is not None) == (reentrant is None)
        y.sum().backward()
        assert_holds(x.grad, 8 * numbers(8))
        assert memory[0]() is None


def under_saved_tensor_hooks() -> None:
    originals = []

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        originals.append(tensor.numel())
        return torch.stack([tensor, tensor], -1)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda pair: pair[..., 1]):
        check_layer(layer)
    assert 16 in originals
    with torch.autograd.graph.save_on_cpu():
        check_layer(layer)

    # The backward pass reads what the hook returns, and nothing else.
    x = leaf(numbers(8))
    with torch.autograd.graph.saved_tensors_hooks(torch.ones_like, lambda ones: ones):
        y = smt.apply(lambda x: (x + 1).exp(), x)
    y.sum().backward()
    assert_holds(x.grad, torch.ones(8, dtype=torch.float64))


def under_autocast() -> None:
    torch.manual_seed(0)
    references = [torch.randn(shape, requires_grad=True) for shape in [(4, 3), (3, 5)]]
    x, w, ids = leaf(references[0], "S0"), leaf(references[1], "R"), [0, 4, 2, 2]
    with torch.autocast("cpu", torch.bfloat16):
        h, loss = smt.apply(lambda x, w: (h := x @ w, sm.cross_entropy(h, ids)), x, w)
        logits = references[0] @ references[1]
        expected = F.cross_entropy(logits, torch.tensor(ids))
        assert smt.apply(lambda x: x + 1, x).dtype == torch.float32
        assert smt.apply(lambda x: x @ x.T, x.double()).dtype == torch.float64
    assert_holds(h, logits.detach())
    torch.testing.assert_close(loss.full_tensor(), expected, atol=0.02, rtol=0)
    loss.full_tensor().backward()
    expected.backward()
    for tensor, reference in zip((x, w), references, strict=True):
        torch.testing.assert_close(tensor.grad.full_tensor(), reference.grad, atol=0.02, rtol=0)


def under_compile() -> None:
    check_layer(torch.compile(lambda x, w: layer(x * 2 / 2, w) + 0, backend="aot_eager"))


@pytest.mark.parametrize(
    "check",
    [
        more_ops,
        separate_and_repeated_passes,
        under_checkpointing,
        under_saved_tensor_hooks,
        under_autocast,
        under_compile,
    ],
)
def test_on_four_ranks(check: Callable[[], None]) -> None:
    job().run(check)


def refusals() -> None:
    x = leaf(numbers(8, 2))
    for name, fn in {
        "gather": lambda x: x.gather(),
        "local": lambda x: x.local(),
        "numpy": lambda x: x.numpy(),
        "`y`": sm.custom_op("ij->ij")(lambda y: y * 2),
    }.items():
        with pytest.raises(NotImplementedError, match=f"{name}.*no gradient|no gradient.*{name}"):
            smt.apply(fn, x)
    with pytest.raises(NotImplementedError, match="no gradient"):
        smt.apply(smt.to_dtensor, x)
    with pytest.raises(ValueError, match="is a leaf"):
        smt.apply(lambda x: x.fill_(0), x)
    with pytest.raises(ValueError, match="changed an input"):
        smt.apply(lambda x, y: y.copy_(x), x, x.detach().clone())
    own_leaf = smt.from_dtensor(x).clone().requires_grad_()
    assert_holds(smt.to_dtensor(own_leaf), numbers(8, 2))
    for captured in (torch.ones(2, requires_grad=True), own_leaf):
        for argument in (x, x.detach()):
            with pytest.raises(TypeError, match="pass it to apply"):
                smt.apply(lambda x, other=captured: x * other, argument)
        with torch.no_grad():
            assert not smt.apply(lambda x, other=captured: x * other, x).requires_grad
    with pytest.raises(IndexError):
        smt.apply(lambda x: x[[8]], x)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(smt.apply(sm.exp, x).sum(), x, create_graph=True)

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
        z = y.log()
        y[0] = 0
        return z

    x = leaf(numbers(8))
    results = [smt.apply(overwrites, x)]
    kept, result = smt.apply(lambda x: (y := x + 1, y * y), x)
    kept.add_(1)
    changed = leaf(numbers(8))
    results += [result, smt.apply(sm.log, changed)]
    with torch.no_grad():
        smt.apply(lambda x: x.fill_(0), changed)
    stepped, on_one_rank = leaf(numbers(8)), leaf(numbers(8))
    with torch.autograd.graph.save_on_cpu():
        results += [smt.apply(sm.log, stepped), smt.apply(sm.log, on_one_rank)]
    with torch.no_grad():
        stepped.add_(1)
        if dist.get_rank() == 2:
            on_one_rank.to_local().add_(1)
    for result in results:
        with pytest.raises(RuntimeError, match="has been written since"):
            result.sum().backward()

    smt.apply(lambda x: x[:], x).mul_(0)
    assert_holds(x, numbers(8))


def test_a_write_never_gives_a_wrong_gradient() -> None:
    job().run(writes_after_the_forward_pass)

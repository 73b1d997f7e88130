"""The layers and their gradients against PyTorch in float64, in each dtype and in random layouts.
The cases with cuda in their name run on a GPU, or on the emulator."""

import random
from functools import partial

import numpy as np
import pytest
import stridemesh as sm
import torch
from torch.nn import functional

from jobs import on_ranks

DEVICES = ["cpu", *["cuda"] * (sm.device_count("cuda") > 0)]
# One rounding, and what float32 arithmetic may add to it, against the largest element.
ERRORS = {
    "float64": (0, 1e-12),
    "float32": (0, 4e-6),
    "bfloat16": (2**-8, 4e-6),
    "float16": (2**-11, 4e-6),
}

pytestmark = pytest.mark.parametrize("device", DEVICES)


def same(x):
    return x


class Case:
    """Makes equal tensors for both libraries. Ours lie in random layouts and views."""

    def __init__(self, mesh, device, dtype, seed):
        self.mesh, self.device, self.dtype = mesh, device, dtype
        self.draw, self.values = random.Random(seed), np.random.default_rng(seed)

    def placements(self, shape):
        kinds = [*map(sm.Shard, range(len(shape)))] * 2 + [sm.Replicate(), sm.Partial()]
        chosen = [self.draw.choice(kinds) for _ in self.mesh.shape]
        first, count = chosen[0], self.mesh.shape[0]
        if isinstance(first, sm.Shard) and chosen.count(first) == 1:
            empty_first = [0] * (count - 2) + [shape[first.dim] // 3]
            empty_first.append(shape[first.dim] - empty_first[-1])
            others = [sm.Shard(first.dim, empty_first), sm.Shard(first.dim, block=2)]
            chosen[0] = self.draw.choice([first, *others])
        return chosen

    def spread(self, array, dtype=None):
        how = self.draw.choice(["plain", "plain", "padded", "transposed"]) if array.ndim > 1 else ""
        stored, view = array, same
        if how == "padded":
            stored, view = np.concatenate([array, array[..., :3]], -1), lambda x: x[..., :width]
            width = array.shape[-1]
        elif how == "transposed":
            dims = (1, 2) if array.ndim > 3 else (0, -1)
            stored, view = array.swapaxes(*dims), lambda x: x.transpose(*dims)
        x = sm.from_dlpack(stored.copy()).to(dtype or array.dtype)
        if self.mesh is not None:
            x = sm.distribute(x, self.mesh, self.placements(x.shape))
        return view(x.to(self.device))

    def floats(self, *shape, dtype=None, edit=same):
        dtype = dtype or self.dtype
        values = torch.tensor(edit(self.values.normal(size=shape)))
        values = values.to(getattr(torch, dtype)).double()
        return self.spread(values.numpy(), dtype), values

    def leaf(self, *shape, **how):
        ours, theirs = self.floats(*shape, **how)
        return ours.requires_grad_(), theirs.requires_grad_()

    def expect(self, found, expected, spread=0.0):
        rounding, noise = ERRORS[self.dtype]
        rounding = max(rounding, ERRORS[found.dtype.name][0])
        found = found.detach().to(sm.float64).to("cpu").numpy()
        expected = expected.detach().numpy()
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(
            found, expected, rounding, (noise + spread) * largest, strict=True
        )

    def check(self, own_op, torch_op, *operands, saves_result=False):
        """Each operand is a pair of tensors."""
        ours, theirs = zip(*operands, strict=True)
        found, expected = own_op(*ours), torch_op(*theirs)
        assert found.dtype == ours[0].dtype
        self.expect(found, expected)
        own_dout, torch_dout = self.floats(*found.shape)
        found.backward(own_dout)
        expected.backward(torch_dout)
        for x, y in operands:
            if y.requires_grad:
                self.expect(x.grad, y.grad, 8 * ERRORS[self.dtype][0] * saves_result)


def everywhere(device, body):
    """Runs body(case) for each dtype: dense, on three ranks, and on a mesh of 2 x 2."""

    def on(mesh):
        # Layouts do not depend on the device, and the emulator is slow.
        for seed, dtype in enumerate(ERRORS if device == "cpu" or mesh is None else ["bfloat16"]):
            body(Case(mesh, device, dtype, seed))

    on(None)
    for shape in [(3,), (2, 2)]:
        on_ranks(int(np.prod(shape)), lambda ctx, shape=shape: on(sm.ProcessMesh(ctx, shape)))


SHAPES = [(7,), (2, 1), (5, 16), (3, 2, 37), (2, 1100), (0, 5)]


def with_special_values(x):
    x[0, ::2], x[1, :-1], x[2] = -np.inf, -np.inf, -np.inf
    x[3, 1], x[4, 20] = np.nan, np.inf
    x[5] = x[5] * 1000 + 20000
    return x


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(device, name):
    def body(case):
        def check(x, dim):
            ops = (partial(getattr(home, name), dim=dim) for home in (sm, torch))
            case.check(*ops, x, saves_result=True)

        for shape in SHAPES:
            check(case.leaf(*shape), -1)
        check(case.leaf(3, 5), 0)
        check(case.leaf(7, 35, edit=with_special_values), 1)

    everywhere(device, body)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_norms(device, name):
    def with_nan_and_offset(x):
        x[0, 3], x[1] = np.nan, x[1] + 10
        return x

    def body(case):
        def check(x, row, **operands):
            def call(home, x, *rest):
                return getattr(home, name)(
                    x, row, eps=0.5, **dict(zip(operands, rest, strict=True))
                )

            case.check(partial(call, sm), partial(call, functional), x, *operands.values())

        def both(*row, **how):
            names = ["weight", "bias"] if name == "layer_norm" else ["weight"]
            return {one: case.leaf(*row, **how) for one in names}

        for shape in [*SHAPES, (300, 9)]:
            check(case.leaf(*shape), shape[-1:], **both(shape[-1]))
        check(case.leaf(4, 3, 7), (3, 7), **both(3, 7))
        check(case.leaf(3, 33, edit=with_nan_and_offset), (33,))
        if case.dtype != "float64":
            check(case.leaf(4, 41), (41,), **both(41, dtype="float32"))
        if name == "layer_norm":
            check(case.leaf(4, 19), (19,), bias=case.leaf(19))

    everywhere(device, body)


def test_the_default_eps_of_rms_norm(device):
    for dtype in ERRORS:
        x = torch.full((2,), 2.0**-12, dtype=getattr(torch, dtype))
        found = sm.rms_norm(sm.from_dlpack(x).to(device), 2).to("cpu")
        torch.testing.assert_close(torch.from_dlpack(found), functional.rms_norm(x, (2,)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(device, reduction):
    def body(case):
        def check(x, is_weighted, smoothing, targets=None):
            shape = list(x[1].shape)
            classes = shape.pop(len(shape) > 1)
            if targets is None:
                targets = np.array(case.values.integers(-(len(shape) > 0), classes, shape))
            operands = [x, (case.spread(targets), torch.tensor(targets))]
            operands += [case.floats(classes, edit=np.exp)] * is_weighted

            def call(home, x, target, weight=None):
                options = {"reduction": reduction, "ignore_index": -1, "label_smoothing": smoothing}
                return home.cross_entropy(x, target, weight=weight, **options)

            case.check(partial(call, sm), partial(call, functional), *operands)

        for shape in [(7,), (9, 37), (3, 1100), (4, 5, 3)]:
            for is_weighted in (False, True):
                check(case.leaf(*shape), is_weighted, case.draw.choice([0, 0.25]))
        masked = case.leaf(3, 35, edit=lambda x: np.where(np.arange(35) < 20, -np.inf, x * 100))
        check(masked, False, 0, np.array([20, 34, -1]))
        check(case.leaf(2, 5, edit=lambda x: x * [[1], [np.nan]]), False, 0, np.array([1, 2]))

    everywhere(device, body)


def test_an_ignored_row_may_hold_anything(device):
    x = sm.from_dlpack(np.array([[0, 0], [np.nan, np.inf]], np.float32)).to(device).requires_grad_()
    loss = sm.cross_entropy(x, [0, -100], label_smoothing=0.5)
    loss.backward()
    assert loss.item() == pytest.approx(np.log(2))
    assert x.grad.tolist() == [[-0.25, 0.25], [0, 0]]


def torch_rope(x, frequencies, start):
    """As in Hugging Face's Llama, whose angles are float32 products."""
    positions = torch.arange(start, start + x.shape[-2]).to(frequencies.dtype)
    angles = torch.outer(positions, frequencies).repeat(1, 2).double()
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def test_rope(device):
    def body(case):
        real = "float64" if case.dtype == "float64" else "float32"
        for shape in [(5, 2), (2, 3, 19, 32), (1, 9, 3, 70), (2, 1, 2, 3, 4), (2, 600), (2, 0, 4)]:
            steps = torch.arange(0, shape[-1], 2, dtype=getattr(torch, real)) / shape[-1]
            start = case.draw.choice([0, 3])
            case.check(
                partial(sm.rope, start=start, theta=500),
                partial(torch_rope, frequencies=1 / 500**steps, start=start),
                case.leaf(*shape),
            )
        case.check(
            lambda x, given: sm.rope(x, 100_000, frequencies=given),
            lambda x, given: torch_rope(x, given.to(getattr(torch, real)), 100_000),
            case.leaf(1, 2, 5, 38),
            case.floats(19, dtype=real),
        )

    everywhere(device, body)


def test_swiglu(device):
    def body(case):
        for shape in [*SHAPES, ()]:
            gate = case.leaf(*shape, edit=lambda x: x * case.draw.choice([1, 50]))
            case.check(sm.swiglu, lambda a, b: functional.silu(a) * b, gate, case.leaf(*shape))

    everywhere(device, body)


def test_swiglu_gives_its_limits(device):
    gate = sm.from_dlpack(np.array([-np.inf, np.inf, np.nan], np.float32)).to(device)
    two = sm.full_like(gate, 2)
    np.testing.assert_array_equal(sm.swiglu(gate, two).tolist(), [0, np.inf, np.nan])
    grads = [x.tolist() for x in sm.swiglu_grad(gate, two, two)]
    np.testing.assert_array_equal(grads, [[0, 4, np.nan], [0, np.inf, np.nan]])


def test_dropout_has_the_mask_of_rand_in_every_layout(device):
    def body(case):
        for seed, shape in enumerate([*SHAPES, ()], 2**63):
            p = case.draw.choice([0, 0.3, 0.3, 0.9, 1])
            kept = torch.tensor(sm.rand(shape, seed=seed).numpy() >= np.float32(p)).double()
            factors = kept / (1 - p) if p < 1 else kept
            case.check(partial(sm.dropout, p=p, seed=seed), factors.mul, case.leaf(*shape))

    everywhere(device, body)


def test_dropout_without_a_seed(device):
    x = sm.ones(4000, device=device)
    first, second = (sm.dropout(x, 0.25) for _ in range(2))
    assert first.tolist() != second.tolist()
    assert 900 < first.tolist().count(0) < 1100
    assert sm.dropout(x, 0.25, False).tolist() == x.tolist()


def test_adamw(device):
    options = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.2}

    def body(case):
        shapes = [*SHAPES, (), (3, 700)] + [(3,)] * 80 * (case.mesh is None)
        state = case.draw.choice([case.dtype, "float32"]) if case.dtype != "float64" else None
        parameters = [case.leaf(*shape) for shape in shapes]
        gradients = [case.floats(*shape) for shape in shapes]
        means = [case.floats(*shape, dtype=state) for shape in shapes]
        squares = [case.floats(*shape, dtype=state, edit=np.exp) for shape in shapes]
        optimizer = torch.optim.AdamW([x for _, x in parameters], **options)
        for (_, x), (_, grad), (_, mean), (_, square) in zip(
            parameters, gradients, means, squares, strict=True
        ):
            x.grad = grad
            optimizer.state[x] = {"step": torch.tensor(2.0), "exp_avg": mean, "exp_avg_sq": square}
        optimizer.step()
        lists = [[x for x, _ in pairs] for pairs in (parameters, gradients, means, squares)]
        sm.adamw_(*lists, 3, **options)
        for found, expected in parameters + gradients + means + squares:
            case.expect(found, expected)

    everywhere(device, body)


def test_work_of_many_tasks(device):
    """Outputs of 8 MiB bypass the cache. The odd width leaves most rows unaligned."""
    shape = (1030, 2050) if device == "cpu" else (70, 530)
    case = Case(None, device, "float32", 0)
    case.check(*(partial(h.softmax, dim=1) for h in (sm, torch)), case.leaf(*shape))
    case.check(sm.swiglu, lambda a, b: functional.silu(a) * b, case.leaf(*shape), case.leaf(*shape))
    norms = (lambda x, w, h=h: h.layer_norm(x, shape[1:], w) for h in (sm, functional))
    case.check(*norms, case.leaf(*shape), case.leaf(shape[1]))


def test_what_communicates(device):
    def body(ctx):
        mesh = sm.ProcessMesh(ctx, (ctx.world_size,))
        for dim in range(3):
            x = sm.randn((2, 3, 5, 4), mesh, [sm.Shard(dim)], seed=1).to(device)
            state = [[x.clone()], [x], [x * 0], [x * 0]]
            with sm.no_communication(ctx):
                results = [sm.rope(x), sm.dropout(x), sm.swiglu(x, x), sm.rms_norm(x, 4)]
                sm.adamw_(*state, 1)
            assert all(y.placements == x.placements for y in results)

    on_ranks(3, body)


def test_refusals(device):
    x, row = sm.ones((2, 4), device=device), sm.ones(3, device=device)
    y, z = x.clone(), x.clone()
    for cause, call in {
        r"\[rms_norm\] the weight must have the normalized shape": lambda: sm.rms_norm(x, 4, row),
        r"\[cross_entropy\] .* are 4 classes": lambda: sm.cross_entropy(x, [0, 1], weight=row),
        "label_smoothing .* not 1.5": lambda: sm.cross_entropy(x, [0, 1], label_smoothing=1.5),
        r"\[rope\] .* even head_dim, not \(2, 3\)": lambda: sm.rope(x[:, :3]),
        r"\[rope\] a head_dim of 4 takes 2 frequencies": lambda: sm.rope(x, frequencies=row),
        r"\[rope\] the start -1": lambda: sm.rope(x, -1),
        r"\[rope\] theta must be positive": lambda: sm.rope(x, theta=0),
        r"\[swiglu\] the gate has shape \(2, 4\)": lambda: sm.swiglu(x, row),
        r"\[dropout\] p must be from 0 to 1, not nan": lambda: sm.dropout(x, np.nan),
        r"\[adamw_\] the step counts from 1": lambda: sm.adamw_([x], [x], [y], [z], 0),
        r"\[adamw_\] beta2 must": lambda: sm.adamw_([x], [x], [y], [z], 1, betas=(0.9, 1)),
        "1 parameters, but 0 gradients": lambda: sm.adamw_([x], [], [y], [z], 1),
        "item 0 of the gradients has shape": lambda: sm.adamw_([x], [row], [y], [z], 1),
        "item 0 of the exp_avg_sqs has come before": lambda: sm.adamw_([x], [z], [y], [y], 1),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
    assert x.tolist() == y.tolist() == z.tolist() == [[1] * 4] * 2

"""What OpInfo's samples leave out of the derived ops: special values, traffic and bad input."""

import itertools
import math
import re

import numpy as np
import pytest
import stridemesh as sm
import torch
from torch.nn import functional

from jobs import on_mesh, on_ranks

SPECIAL = [0, 1e-30, 1e-9, 0.5, 1, 1.5, 2.5, 3, 6, 100, 1e4, 2**23 + 1, 1e30, math.inf]
SPECIAL = [*SPECIAL, *(-float(value) for value in SPECIAL), math.nan]

UNARY = """sin cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc expm1 log1p log2 log10
    floor ceil trunc round frac sign square reciprocal exp2 logit nan_to_num isnan isinf isfinite
    isposinf isneginf signbit elu celu selu leaky_relu hardtanh relu6 hardsigmoid hardswish softplus
    softsign logsigmoid mish"""
BINARY = "atan2 hypot copysign fmod logaddexp xlogy fmax fmin isclose"


def torch_function(name):
    return getattr(functional, name, None) or getattr(torch, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split()])
def test_special_values(name, dtype):
    x = torch.tensor(SPECIAL, dtype=dtype)
    operands = (x[:, None], x) if name in BINARY.split() else (x,)
    found = torch.from_dlpack(getattr(sm, name)(*operands))
    # In float32, PyTorch's vector code overflows in fmod.
    expected = torch_function(name)(*(y.double() if name == "fmod" else y for y in operands))
    expected = expected.to(found.dtype)
    tolerance = 1e-6 if dtype == torch.float32 else 1e-14
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=1e-37, equal_nan=True)
    if name not in ("fmax", "fmin"):
        zeros = expected == 0
        assert found[zeros].signbit().tolist() == expected[zeros].signbit().tolist()


@pytest.mark.parametrize(
    "name", ["elu", "celu", "selu", "hardtanh", "relu6", "softplus", "logsigmoid", "mish", "frac"]
)
def test_gradients_at_kinks_and_far_out(name):
    x = torch.tensor([0, 1, -1, 6, 20, 1e4, -1e4, 1e30, -1e30], requires_grad=True)
    torch_function(name)(x).sum().backward()
    own = sm.clone(x.detach()).requires_grad_()
    getattr(sm, name)(own).sum().backward()
    torch.testing.assert_close(torch.from_dlpack(own.grad), x.grad)


def test_in_place_forms_keep_what_their_gradients_need():
    x = sm.arange(1.0, 4.0).requires_grad_()
    (x * 1).square_().addcmul_(x, x, value=2).add_(x, alpha=-1).sum().backward()
    assert x.grad.tolist() == [5, 11, 17]
    with pytest.raises(TypeError, match="float32 does not fit an output of int64"):
        sm.arange(3).reciprocal_()


@pytest.mark.parametrize(
    ("shape", "layouts"),
    [((3,), ["S0", "S1", "P"]), ((2, 2), ["S0,S1", "S1,S1", "R,S1"]), ((5,), ["S1"])],
)
def test_sorts_with_ties_and_nan_in_every_algorithm(shape, layouts):
    draw = np.random.default_rng(0)
    arrays = [draw.integers(-9, 9, size).astype("f4") for size in [(2, 700), (7, 13), (1, 3)]]
    for array in arrays:
        array[array == 8], array[array == -9] = np.nan, -np.inf

    def body(ctx):
        mesh = sm.ProcessMesh(ctx, shape)
        for array, layout, descending in itertools.product(arrays, layouts, [False, True]):
            x = sm.distribute(array, mesh, layout)
            # Reversed shards, and after the merge of two dims block-cyclic ones.
            for own, same in [
                (x, array),
                (x[:, ::-1], array[:, ::-1]),
                (x.flatten(), array.ravel()),
            ]:
                values, indices = torch.tensor(same.copy()).sort(descending=descending, stable=True)
                found = own.sort(descending=descending)
                np.testing.assert_array_equal(found.values.numpy(), values)
                np.testing.assert_array_equal(found.indices.numpy(), indices)
            for k in (2, array.shape[1] // 2):
                order = torch.tensor(array).argsort(descending=descending, stable=True)
                found = x.topk(k, largest=descending).indices
                np.testing.assert_array_equal(found.numpy(), order[:, :k])

    on_ranks(math.prod(shape), body)


LENGTH, RANKS = 16000, 8
SHARD = LENGTH // RANKS * 8  # In bytes. To gather, a rank would receive 7 of these.

# The most that a rank may receive, in shards.
TRAFFIC = [
    (lambda x, ids: x.sort(), 5),
    (lambda x, ids: x.view(8, -1).reshard("S1").sort(), 4),
    (lambda x, ids: x.topk(5), 0.1),
    (lambda x, ids: x.max(0), 0.01),
    (lambda x, ids: x.logsumexp(0), 0.01),
    (lambda x, ids: x.std(), 0.01),
    (lambda x, ids: x.dot(x), 0),
    (lambda x, ids: sm.einsum("i,i,j->j", x, x, [1.0, 2.0]), 0.01),
    (lambda x, ids: x.abs().multinomial(3), 0.1),
    (lambda x, ids: x.abs().multinomial(16, True), 0.5),
    (lambda x, ids: x.gather(0, ids), 2.1),
    (lambda x, ids: x.scatter_add(0, ids, x), 2.1),
    (lambda x, ids: x.view(8, -1).gather(1, np.zeros((8, 3), int)), 0),
    (lambda x, ids: sm.searchsorted(sm.arange(LENGTH, x.mesh, "S0"), [5, 9000]), 0.01),
    (lambda x, ids: sm.isin(ids, [3, 4]), 0),
    (lambda x, ids: sm.nll_loss(x[None], [7]), 0.01),
    (lambda x, ids: x.roll(3), 0.01),
    (lambda x, ids: sm.pad(x, (2, 3), "reflect"), 0.01),
    (lambda x, ids: sm.pad(x, (2, 3)), 0.01),
    (lambda x, ids: x.diff(), 0.01),
    (lambda x, ids: x.cumprod(0), 5),
    (lambda x, ids: x.repeat(3), 0),
    (lambda x, ids: x.repeat_interleave(3), 0),
    (lambda x, ids: x.repeat_interleave(ids % 2), 0.5),
    (lambda x, ids: x.view(80, -1).tril().sin().masked_fill(x.view(80, -1) > 0, 1), 0),
]


def test_no_op_gathers_a_sharded_dim():
    draw = np.random.default_rng(0)
    values, places = draw.normal(size=LENGTH), draw.permutation(LENGTH)
    over = []

    def body(ctx):
        mesh = sm.ProcessMesh(ctx, RANKS)
        x, ids = (sm.distribute(array, mesh, "S0") for array in (values, places))
        for row, (op, limit) in enumerate(TRAFFIC):
            ctx.reset_stats()
            op(x, ids)
            if ctx.stats().bytes_received > limit * SHARD:
                over.append((row, ctx.stats().bytes_received / SHARD))
        assert x.sort().values.dist_attr == x.dist_attr

    sm.run_threads(RANKS, body, timeout=60)
    assert not over


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (3, False), (4, True)])
def test_multinomial_follows_its_weights_in_every_layout(count, replacement):
    weights = np.tile(np.array([0, 1, 2, 0, 5, 0], "f4"), (2000, 1))
    drawn = sm.multinomial(weights, count, replacement, seed=3).numpy()
    shares = np.bincount((drawn if replacement else drawn[:, 0]).ravel(), minlength=6)
    np.testing.assert_allclose(shares / shares.sum(), weights[0] / 8, rtol=0.15)
    assert count != 3 or (np.sort(drawn) == [1, 2, 4]).all()

    def body(ctx):
        for layout in ("S0,S1", "R,S1"):
            x = sm.distribute(weights[:40], sm.ProcessMesh(ctx, (2, 2)), layout)
            assert (x.multinomial(count, replacement, seed=3).numpy() == drawn[:40]).all()
        unseeded = [x.multinomial(count, replacement).tolist() for _ in range(2)]
        assert unseeded[0] != unseeded[1]

    on_ranks(4, body)


REFUSALS = [
    (lambda x: x.topk(5), ValueError, "[topk] k = 5 is out of range for a dim of size 4"),
    (lambda x: x.sort(2), IndexError, "[sort] dim 2"),
    (lambda x: x.to("complex64").sin(), TypeError, "[sin] there is no kernel for complex64"),
    (lambda x: x.lerp(x[0, :3], 0.5), ValueError, "[lerp] the shapes"),
    (lambda x: x.gather(1, [[0], [0], [4]]), IndexError, "[gather] index 4 is out of range"),
    (lambda x: x.gather(1, [[0]] * 4), ValueError, "[gather] an index of shape (4, 1)"),
    (lambda x: x.scatter_(0, [[0, 3]], 1), IndexError, "[scatter_] index 3 is out of range"),
    (lambda x: x.masked_fill(x, 0), TypeError, "[masked_fill] the condition must be bool"),
    (lambda x: (10.5 - x).multinomial(1), ValueError, "[multinomial] the weights must be finite"),
    (lambda x: x.multinomial(5), ValueError, "cannot draw 5 samples"),
    (lambda x: sm.pad(x, (4, 0), "reflect"), ValueError, "[pad] widths of 4 and 0 are too much"),
    (lambda x: sm.pad(x, (-3, -3)), ValueError, "[pad] a dim of size 1 cannot change by -3"),
    (lambda x: x.repeat_interleave([1, -1, 1], 0), ValueError, "a number of repeats is negative"),
    (lambda x: sm.einsum("ij,jk", x, x), ValueError, "[einsum] a dim has both size 4 and size 3"),
    (lambda x: sm.einsum("ij->k", x), ValueError, "[einsum] the result's 'k'"),
    (lambda x: sm.nll_loss(x, [0, 1, -1]), IndexError, "[nll_loss] the class -1 is negative"),
    (lambda x: sm.one_hot(x.to("int64"), 11), IndexError, "class 11 is out of range for 11"),
    (lambda x: x.any(()), ValueError, "[any] with dim=() PyTorch reduces no dims"),
    (lambda x: x.to("int32").add(1, alpha=0.5), TypeError, "[add] a factor for int32"),
]


@on_mesh(3)
def test_bad_input_is_refused_on_every_rank(mesh):
    array = np.arange(12.0).reshape(3, 4)
    for x in (sm.clone(array), sm.distribute(array, mesh, "S0")):
        for misuse, kind, text in REFUSALS:
            with pytest.raises(kind, match=re.escape(text)):
                misuse(x)
        assert (x.numpy() == array).all()


def test_a_star_import_keeps_pythons_max():
    names = {}
    exec("from stridemesh import *\nlargest = max(1, 2)", names)
    assert names["largest"] == 2 and names["sort"] is sm.sort

"""Every built-in op on its own samples, and programs that mix them, against PyTorch's autograd."""

import random
from functools import partial

import numpy as np
import pytest
import stridemesh as sm
import torch
from torch.nn import functional

from jobs import on_ranks

TORCH_FORMS = {
    "amax": lambda x, dim=(), *rest: x.amax(dim, *rest),
    "amin": lambda x, dim=(), *rest: x.amin(dim, *rest),
    "var": lambda x, dim=None, keepdim=False: x.var(dim, keepdim=keepdim),
    "prod": lambda x, dim=None, keepdim=False: product(x, dim, keepdim),
    "floor_divide": partial(torch.div, rounding_mode="floor"),
    "minimum": lambda x, other: x.minimum(torch.as_tensor(other)),
    "maximum": lambda x, other: x.maximum(torch.as_tensor(other)),
    "logical_and": lambda x, other: (x != 0) & (other != 0),
    "logical_or": lambda x, other: (x != 0) | (other != 0),
    "logical_xor": lambda x, other: (x != 0) ^ (other != 0),
    "cross_entropy": lambda x, target, reduction="mean", ignored=-100: functional.cross_entropy(
        x, target, reduction=reduction, ignore_index=ignored
    ),
    "rope": lambda x, start=0, theta=1e4: turned(x, start, theta),
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "dropout": lambda x, p, seed: x * torch.from_dlpack(sm.rand(x.shape, seed=seed) >= p) / (1 - p),
    "embedding": lambda weight, ids, sparse=False: functional.embedding(ids, weight),
    "index_get": lambda x, indices: x[indices],
    "index_add_": lambda x, dim, ids, source, alpha: x.index_add_(dim, ids, source, alpha=alpha),
    "where": torch.where,
    "as_real": torch.view_as_real,
    "as_complex": torch.view_as_complex,
    "scaled_dot_product_attention": lambda *given: functional.scaled_dot_product_attention(
        *given[:6], **dict(zip(["scale", "enable_gqa"], given[6:], strict=False))
    ),
    "embedding.padding_idx": lambda weight, ids, sparse, padding: functional.embedding(
        ids, weight, padding
    ),
    "round.decimals": lambda x, decimals: x.round(decimals=decimals),
    "vector_norm": torch.linalg.vector_norm,
    # Its stream is not PyTorch's, so the layouts are compared with one rank.
    "multinomial": lambda x, *rest: torch.from_dlpack(sm.multinomial(x.detach(), *rest)),
}

# PyTorch takes these by name alone, or in another place.
KEYWORDS = {"alpha", "beta", "approximate", "dtype", "indexing", "reduction", "rounding_mode"}
KEYWORDS_OF = {
    **dict.fromkeys(["addcmul", "addcdiv"], "value"),
    **dict.fromkeys(["sort", "argsort", "aminmax"], "dim"),
    **dict.fromkeys(["searchsorted", "bucketize"], "out_int32"),
}


def product(x, dim, keepdim):
    if not isinstance(dim, tuple):
        return x.prod() if dim is None else x.prod(dim, keepdim)
    for one in dim:
        x = x.prod(one, True)
    return x if keepdim else x.squeeze(dim)


def turned(x, start, theta):
    length, half = x.shape[-2], x.shape[-1] // 2
    angles = np.outer(np.arange(start, start + length), theta ** (-np.arange(half) / half))
    pairs = torch.complex(*x.chunk(2, -1)) * torch.tensor(np.exp(1j * angles))
    return torch.cat([pairs.real, pairs.imag], -1)


def call_torch(op, arguments):
    name = op.name.partition(".")[0]
    if op.name in TORCH_FORMS:
        return TORCH_FORMS[op.name](*arguments)
    form = next(getattr(h, name) for h in (torch.Tensor, functional, torch) if hasattr(h, name))
    unnamed, named = [], {}
    for key, value in zip(op.parameters, arguments, strict=False):
        if named or key in KEYWORDS or key == KEYWORDS_OF.get(name):
            named[key] = getattr(torch, str(value)) if isinstance(value, sm.DType) else value
        else:
            unnamed.append(value)
    return form(*unnamed, **named)


def mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(mapped(function, item) for item in value)
    return function(value.numpy()) if isinstance(value, sm.DenseTensor) else value


def some_placements(draw, mesh, shape):
    kinds = [*map(sm.Shard, range(len(shape)))] * 2 + [sm.Replicate(), sm.Partial()]
    return [draw.choice(kinds) for _ in mesh.shape]


class Sides:
    """Makes each array a leaf of ours and one of PyTorch's, and compares their gradients."""

    def __init__(self, draw, mesh):
        self.draw, self.mesh, self.ours, self.theirs = draw, mesh, [], []

    def spread(self, array):
        if self.mesh is None:
            return sm.from_dlpack(array.copy())
        return sm.distribute(array, self.mesh, some_placements(self.draw, self.mesh, array.shape))

    def own_leaf(self, array):
        x = self.spread(array)
        if array.dtype.kind in "fc":
            self.ours.append(x.requires_grad_())
        return x

    def torch_leaf(self, array):
        x = torch.tensor(array)
        if array.dtype.kind in "fc":
            self.theirs.append(x.requires_grad_())
        return x

    def compare(self, found, expected):
        douts = []
        for x, y in zip(found, expected, strict=True):
            values = y.detach().resolve_conj().numpy()
            np.testing.assert_allclose(x.detach().numpy(), values, atol=1e-9, strict=True)
            weights = np.random.default_rng(len(douts)).normal(size=(2, *x.shape))
            douts.append(np.array(weights[0] + 1j * weights[1] if y.is_complex() else weights[0]))
        used = [i for i, x in enumerate(found) if x.requires_grad]
        sm.backward([found[i] for i in used], [self.spread(douts[i]) for i in used])
        for y, dout in zip(expected, douts, strict=True):
            if y.requires_grad:
                y.backward(torch.tensor(dout), retain_graph=True)
        for x, y in zip(self.ours, self.theirs, strict=True):
            grad = x.grad.to_dense() if isinstance(x.grad, sm.SelectedRows) else x.grad
            wanted = 0 if y.grad is None else y.grad.resolve_conj().numpy()
            np.testing.assert_allclose(0 if grad is None else grad.numpy(), wanted, atol=1e-8)


def on_each_mesh(body):
    body(None)
    for shape in [(3,), (2, 2)]:
        on_ranks(int(np.prod(shape)), lambda ctx, shape=shape: body(sm.ProcessMesh(ctx, shape)))


def check_call(mesh, op, arguments, seed=0):
    sides = Sides(random.Random(seed), mesh)
    ours, theirs = mapped(sides.own_leaf, arguments), mapped(sides.torch_leaf, arguments)
    if op.name.endswith("_"):
        ours[0], theirs[0] = ours[0].clone(), theirs[0].clone()
    found, expected = op(*ours), call_torch(op, theirs)
    if not isinstance(found, tuple):
        found, expected = [found], [expected]
    assert found[0].requires_grad == expected[0].requires_grad
    sides.compare(found, expected)


@pytest.mark.parametrize("op", sm.builtin_ops(), ids=lambda op: op.name)
def test_samples(op):
    for seed, arguments in enumerate(op.samples()):
        on_each_mesh(partial(check_call, op=op, arguments=arguments, seed=seed))


TAKE_COMPLEX = """add sub mul div pow neg abs exp log sqrt rsqrt tanh sigmoid sum mean prod var norm
    matmul cat index_add_"""


@pytest.mark.parametrize("name", TAKE_COMPLEX.split())
def test_complex_numbers(name):
    op = sm.find_op(name)
    arguments = mapped(
        lambda a: sm.from_dlpack(a * np.exp(0.7j * a) if a.dtype.kind == "f" else a),
        op.samples()[0],
    )
    on_each_mesh(partial(check_call, op=op, arguments=arguments))


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        *[(name, []) for name in ("abs", "relu", "prod", "amax", "amin", "norm")],
        *[(name, [1]) for name in ("prod", "amax", "maximum", "minimum", "norm")],
        ("pow", [0]),
        ("pow", [2]),
        ("norm", [2, 1]),
        ("norm", [np.inf]),
    ],
)
def test_zeros_and_ties(name, rest):
    x = sm.from_dlpack(np.array([[0.0, 0, 0], [1, 0, 2], [2, 1, -2]]))
    on_each_mesh(partial(check_call, op=sm.find_op(name), arguments=[x, *rest]))


def some_view(draw, shape):
    """A function that gives the same view of our tensor and of PyTorch's."""
    if not shape or 0 in shape:
        return lambda x: x.unsqueeze(0)
    dim, other = draw.randrange(len(shape)), draw.randrange(len(shape))
    place, step = draw.randrange(shape[dim]), draw.choice([1, 1, 2, 3])
    return draw.choice(
        [
            lambda x: x[(slice(None),) * dim + (slice(place // 2, None, step),)],
            lambda x: x.select(dim, place),
            lambda x: x.transpose(dim, other),
            lambda x: x.unsqueeze(dim),
            lambda x: x.diagonal(0, dim, other) if dim != other else x,
        ]
    )


def some_read(draw, shape):
    """Also the views that repeat elements, or that a mesh may have to copy."""
    if not shape or 0 in shape or len(shape) > 3:
        return lambda x: x * 2
    dim = draw.randrange(len(shape))
    ids = [draw.randrange(shape[0]) for _ in range(3)]
    return draw.choice(
        [
            lambda x: x.expand(2, *shape),
            lambda x: x.unfold(dim, min(2, shape[dim]), 1),
            lambda x: x.flatten()[::2],
            lambda x: x.reshape(shape[::-1]),
            lambda x: x.contiguous(),
            lambda x: x[ids],
            lambda x: x.sum(dim),
            lambda x: x.softmax(dim),
            lambda x: x.tanh(),
        ]
    )


def run_program(mesh, seed):
    """Views of shared buffers are taken, written and read in any order."""
    draw, values = random.Random(seed), np.random.default_rng(seed)
    sides = Sides(draw, mesh)

    def leaf(shape):
        array = np.array(values.normal(size=shape))
        return sides.own_leaf(array), sides.torch_leaf(array)

    shape = tuple(draw.choice([2, 3, 4, 5]) for _ in range(draw.randint(1, 3)))
    x, y = leaf(shape)
    plain = values.normal(size=shape)
    # PyTorch takes an early view of a plain tensor for a leaf, so only ours is plain.
    live = [(x * 1, y * 1), (sides.spread(plain), torch.tensor(plain, requires_grad=True) * 1)]
    outputs = []
    for _ in range(draw.randint(4, 14)):
        x, y = draw.choice(live)
        step = draw.choice(["view", "view", "read", "read", "write", "write", "reshard"])
        if step == "view" and x.ndim < 5:
            view = some_view(draw, x.shape)
            live.append((view(x), view(y)))
        elif step == "read":
            read = some_read(draw, x.shape)
            x, y = read(x), read(y)
            view = some_view(draw, x.shape)
            outputs.append((view(x) + 0, view(y) + 0))
        elif step == "reshard":
            moved = x.reshard(some_placements(draw, mesh, x.shape)) if mesh else x.clone()
            live.append((moved, y.clone()))
        elif step == "write" and not x.is_read_only:
            ours, theirs = leaf(x.shape[draw.randint(0, x.ndim) :])
            how = draw.choice(["add_", "copy_", "mul_", "zero_"])
            getattr(x, how)(*[ours] * (how != "zero_"))
            if how == "mul_":  # PyTorch would not keep the value that this overwrites.
                y.copy_(y.clone() * theirs)
            else:
                getattr(y, how)(*[theirs] * (how != "zero_"))
    outputs += [pair for pair in live if not pair[0].is_read_only]
    sides.compare(*zip(*outputs, strict=True))


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_programs_of_views_and_writes(first):
    on_each_mesh(lambda mesh: [run_program(mesh, seed) for seed in range(first, first + 30)])

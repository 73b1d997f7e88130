"""Attention against its textbook form in PyTorch, in every layout, with its traffic and memory."""

import math
import random

import numpy as np
import pytest
import stridemesh as sm
import torch

from jobs import on_mesh, on_ranks, python, succeed

attention = sm.scaled_dot_product_attention
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}


def textbook(q, k, v, attn_mask=None, is_causal=False, scale=None, query_offset=0, **_):
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -math.inf) if is_bool else scores + attn_mask
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(query_offset + 1)
        scores = scores.masked_fill(later, -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0) @ v


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def operands(batch, heads, key_heads, queries, keys, width=8, value_width=5):
    return [
        normal(batch, heads, queries, width),
        normal(batch, key_heads, keys, width),
        normal(batch, key_heads, keys, value_width),
    ]


def check(arrays, dtype="float32", place=lambda x: x, learns_mask=False, **options):
    """Compares the result and the gradients. `place` lays each tensor out."""

    def values(x):
        return x.detach().to("float64").numpy()

    dense = [sm.from_dlpack(a) if a.dtype == bool else sm.from_dlpack(a).to(dtype) for a in arrays]
    theirs = [
        torch.tensor(a if a.dtype == bool else values(x))
        for a, x in zip(arrays, dense, strict=True)
    ]
    ours = list(map(place, dense))
    leaves = list(zip(ours, theirs, strict=True))[: 3 + learns_mask]
    for x, y in leaves:
        x.requires_grad_(), y.requires_grad_()
    found, expected = attention(*ours, enable_gqa=True, **options), textbook(*theirs, **options)
    assert found.dtype == dense[0].dtype
    dout = sm.from_dlpack(normal(*found.shape)).to(dtype)
    found.backward(place(dout))
    expected.backward(torch.tensor(values(dout)))
    for x, y in [(found, expected.detach()), *((x.grad, y.grad) for x, y in leaves)]:
        tolerance = TOLERANCES[dtype] * np.abs(y.numpy()).max(initial=1)
        np.testing.assert_allclose(values(x), y.numpy(), atol=tolerance, rtol=0, equal_nan=False)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 300), (17, 5), (270, 530)])
def test_tiles_and_masks(dtype, queries, keys):
    arrays = operands(2, 4, 2, queries, keys)
    check(arrays, dtype)
    check(arrays, dtype, is_causal=True, scale=1.5)
    check(arrays, dtype, is_causal=True, query_offset=keys // 2)
    check([*arrays, normal(2, 1, 1, keys) > -1], dtype, is_causal=True)
    check([*arrays, normal(4, queries, 1) > 0], dtype)  # Some queries see no key.
    check([*arrays, normal(keys, queries).T], dtype)
    check([*arrays, normal(4, 1, keys)], dtype, learns_mask=True)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.transpose(2, 3).contiguous().transpose(2, 3),
        lambda x: x.flip(0, 2).contiguous().flip(0, 2),
    ],
)
def test_strides(view):
    for queries in (1, 140):
        check(operands(2, 2, 1, queries, 270), place=view)


@pytest.mark.parametrize("sizes", [(0, 2, 2, 3, 4), (1, 2, 2, 0, 4), (1, 2, 2, 3, 0)])
def test_empty_dims(sizes):
    check(operands(*sizes), is_causal=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4), (5, 4), (5, 2)],
        [(2, 1, 3, 4), (3, 5, 4), (2, 1, 1, 5, 2)],
        [(2, 3, 0), (2, 5, 0), (2, 5, 2)],
    ],
)
def test_other_shapes(shapes):
    arrays = [normal(*shape).astype(np.float32) for shape in shapes]
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, arrays))
    np.testing.assert_allclose(attention(*arrays).numpy(), expected.numpy(), atol=1e-6, strict=True)


def test_extreme_scores():
    q, k, v = operands(1, 1, 1, 3, 600)
    check([q, k, v, np.linspace(-3000, 0, 600)[None]])
    check([q, k, v, np.where(np.arange(600) < 400, -np.inf, 0)[None]])
    q[0, 0, 1, 0] = np.nan
    out = attention(*(x.astype(np.float32) for x in (q, k, v))).numpy()
    assert np.isnan(out).all(-1).tolist() == [[[False, True, False]]]


@pytest.mark.parametrize("shape", [(2,), (3,), (2, 2)])
def test_random_layouts(shape):
    def body(ctx):
        draw = random.Random(shape[0])
        mesh = sm.ProcessMesh(ctx, shape)

        def place(x):
            kinds = [*map(sm.Shard, range(x.ndim)), sm.Shard(x.ndim - 2), sm.Replicate()]
            placements = [draw.choice(kinds) for _ in shape]
            dims = [draw.randrange(x.ndim)] * (draw.random() < 0.2)
            return sm.distribute(x.flip(dims), mesh, placements).flip(dims)

        for _ in range(40):
            key_heads, keys = draw.randint(1, 3), draw.choice([1, 7, 30])
            arrays = operands(2, key_heads * draw.randint(1, 3), key_heads, 5, keys)
            masks = [[], [normal(2, 1, 1, keys) > -1], [normal(arrays[0].shape[1], 5, keys)]]
            kind, offset = draw.randrange(3), draw.choice([None, 0, 20])
            causal = {} if offset is None else {"is_causal": True, "query_offset": offset}
            dtype = draw.choice(["float32", "float32", "bfloat16", "float64"])
            check(arrays + masks[kind], dtype, place, learns_mask=kind == 2, **causal)

    on_ranks(math.prod(shape), body)


@on_mesh(2, 2)
def test_batch_and_heads_move_nothing(mesh):
    q, k, v = operands(3, 9, 3, 6, 6)
    layouts = ["S0,S1[6,3]", "S0,S1", "S0,S1"]
    ours = [
        sm.distribute(x, mesh, p).requires_grad_() for x, p in zip((q, k, v), layouts, strict=True)
    ]
    shared = [
        sm.distribute(x, mesh, p) for x, p in zip((q, k, v), ["S0,S1", "S0,R", "S0,R"], strict=True)
    ]
    with sm.no_communication(mesh.context):
        out = attention(*ours, is_causal=True, enable_gqa=True)
        out.backward(out.detach())
        from_replicas = attention(*shared, is_causal=True, enable_gqa=True)
    expected = textbook(*map(torch.tensor, (q, k, v)), is_causal=True)
    for found in (out.detach(), from_replicas):
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-12)


@on_mesh(4)
def test_a_ring_passes_each_shard_of_keys_once(mesh):
    q, k, v = (sm.distribute(x, mesh, "S2").requires_grad_() for x in operands(1, 2, 2, 64, 64))
    others = (k.nbytes + v.nbytes) * (mesh.size - 1) // mesh.size
    mesh.context.reset_stats()
    out = attention(q, k, v)
    assert mesh.context.stats().bytes_received == others
    assert out.placements == q.placements
    out.backward(out.detach())
    assert mesh.context.stats().bytes_received == 3 * others


@pytest.mark.parametrize("layout", ["S1", "S2"])
def test_a_cache_is_read_where_it_lies(layout):
    def body(ctx):
        mesh = sm.ProcessMesh(ctx, ctx.world_size)
        q, k, v = (x.astype(np.float32) for x in operands(1, 6, 3, 60, 60))
        expected = textbook(*map(torch.tensor, (q, k, v)), is_causal=True)
        keys, values = (
            sm.full((1, 3, 80, x.shape[-1]), np.nan, mesh=mesh, placements=layout) for x in (k, v)
        )
        for start, end in [(0, 57), (57, 59), (59, 60)]:
            keys[:, :, start:end], values[:, :, start:end] = k[:, :, start:end], v[:, :, start:end]
            ctx.reset_stats()
            out = attention(
                q[:, :, start:end],
                keys,
                values,
                is_causal=True,
                enable_gqa=True,
                query_offset=start,
            )
            assert ctx.stats().bytes_received <= (layout == "S2") * 3 * out.nbytes
            np.testing.assert_allclose(out.numpy(), expected[:, :, start:end], atol=1e-5)

    on_ranks(3, body)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_memory_is_linear_in_the_sequence(dtype):
    """The scores alone would take 256 MiB in float32."""
    source = f"""
        def peak_after(length):
            x = sm.randn((1, length, 2), dtype="{dtype}").requires_grad_()
            sm.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        print(-peak_after(64) + peak_after(8192))
    """
    assert int(succeed(*python(source))) < {"float32": 8, "float64": 128}[dtype]


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"key": normal(2, 5, 3)}, ValueError, "differ in width"),
        ({"value": normal(2, 6, 8)}, ValueError, "differ in length"),
        ({"query": normal(8)}, ValueError, "at least 2 dims"),
        ({"query": normal(4, 3, 8)}, ValueError, "need enable_gqa"),
        ({"query": normal(3, 3, 8), "enable_gqa": True}, ValueError, "must divide"),
        ({"query": normal(3, 3, 8)}, ValueError, "do not broadcast"),
        ({"query": np.ones((2, 3, 8), np.float32)}, TypeError, "one dtype"),
        ({"attn_mask": normal(3, 4)}, ValueError, r"attn_mask has shape \(3, 4\)"),
        ({"attn_mask": np.ones((3, 5), int)}, TypeError, "not int64"),
        ({"dropout_p": 0.1}, ValueError, "dropout_p must be 0"),
        ({"query_offset": 2}, ValueError, "needs is_causal"),
        ({"query_offset": -1, "is_causal": True}, ValueError, "query_offset is -1"),
    ],
)
def test_refusals(change, error, text):
    usual = {"query": normal(2, 3, 8), "key": normal(2, 5, 8), "value": normal(2, 5, 8)}
    with pytest.raises(error, match=rf"\[scaled_dot_product_attention\] .*{text}"):
        attention(**usual | change)

"""Ops that are defined in Python, and autograd as Python spells it."""

import copy

import numpy as np
import pytest
import stridemesh as sm

from jobs import call, on_mesh, python, succeed

VALUES = np.random.default_rng(0).normal(size=(4, 6))


@sm.custom_op("...d,d->...d", unsharded="d")
def rms_norm(x, weight, eps=1e-6):
    """Rows of length 1."""
    rows = x.numpy()
    return rows / np.sqrt((rows * rows).mean(-1, keepdims=True) + eps) * weight.numpy()


@rms_norm.gradient
def rms_norm_gradient(dout, x, weight, eps):
    scale = ((x * x).mean(-1, True) + eps).rsqrt()
    g = dout * weight * scale
    return g - x * scale * scale * (g * x).mean(-1, True), dout * x * scale


@on_mesh(2)
def test_a_kernel_trains_as_its_composite_does(mesh):
    x = sm.distribute(VALUES, mesh, "S1").requires_grad_()
    weight = sm.distribute(VALUES[0], mesh, "S0").requires_grad_()
    fused = rms_norm(x, weight, eps=0.1)
    plain = x * ((x * x).mean(-1, True) + 0.1).rsqrt() * weight
    np.testing.assert_allclose(fused.detach().numpy(), plain.detach().numpy())
    grads = [sm.grad(y, [x, weight], [VALUES]) for y in (fused, plain)]
    for found, expected in zip(*grads, strict=True):
        assert found.placements == expected.placements
        np.testing.assert_allclose(found.numpy(), expected.numpy())
    assert (rms_norm.__name__, rms_norm.__doc__) == ("rms_norm", "Rows of length 1.")


@on_mesh(3)
def test_offsets_lists_shapes_and_accumulation(mesh):
    @sm.custom_op("*ij,j->ijk", shapes=lambda xs, bias, depth: [(*xs[0].shape, depth)])
    def ramp(xs, bias=None, depth=2, *, out, offset):
        rows = offset["i"] + np.arange(xs[0].shape[0])[:, None]
        out.copy_((sum(xs) + rows + (0 if bias is None else bias))[..., None])

    @sm.custom_op("j,ij->j", mutates="totals", accumulates=True)
    def add_columns(totals, x):
        totals += x.sum(0)

    x = sm.distribute(VALUES, mesh, "S0")
    totals = sm.zeros((6,), mesh, "P", sm.float64)
    with sm.no_communication(mesh.context):
        y = ramp([x, x], depth=3)
        assert add_columns(totals, x) is totals
    expected = 2 * VALUES + np.arange(4)[:, None]
    np.testing.assert_allclose(y.numpy(), np.stack([expected] * 3, -1))
    np.testing.assert_allclose(totals.numpy(), VALUES.sum(0))
    out = sm.zeros((4, 6, 2), mesh, "S2", sm.float64)
    assert ramp([x, x], VALUES[0], out=out) is out
    np.testing.assert_allclose(out[..., 1].numpy(), expected + VALUES[0])


@on_mesh(2)
def test_a_composite_spares_the_gather_and_is_differentiated(mesh):
    @sm.custom_op("i->i", unsharded="i")
    def centred(x):
        raise AssertionError("the kernel would need all of x")

    centred.composite(lambda x: x - x.mean())
    x = sm.distribute(VALUES[0], mesh, "S0").requires_grad_()
    centred(x)[0].backward()
    np.testing.assert_allclose(x.grad.numpy(), np.eye(6)[0] - 1 / 6)


def test_mistakes_are_named():
    x = sm.ones((2, 3)).requires_grad_()
    with pytest.raises(TypeError, match=r"\[rms_norm\] missing a required argument: 'weight'"):
        rms_norm(x)
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2,\) do not fit"):
        rms_norm(x, sm.ones((2,)))
    with pytest.raises(ValueError, match=r"returned the shapes \[\(3,\)\]"):
        sm.custom_op("ij->ij")(lambda x: x[0])(x)
    with pytest.raises(ValueError, match="has no gradient for `x`"):
        sm.custom_op("ij->ij")(lambda x: x * 2)(x).sum().backward()
    with pytest.raises(ValueError, match="the rule has 2 inputs"):
        sm.custom_op("i,i->i")(lambda x: x)
    with pytest.raises(ValueError, match="call detach"):
        x.numpy()


def test_a_training_step():
    w = sm.ones((3,)).requires_grad_()
    data = np.array([1, 2, 3], np.float32)
    loss = (w * data).sum()
    data[:] = 0  # The graph has its own copy.
    loss.backward()
    w.grad *= 2
    with sm.no_grad():
        w -= w.grad
    assert sm.is_grad_enabled()
    assert (w.tolist(), w.requires_grad) == ([-1, -3, -5], True)
    twin = copy.deepcopy(w)
    w.grad = twin.grad = None
    twin.sum().backward()
    assert (w.grad, twin.grad.tolist()) == (None, [1, 1, 1])
    assert sm.grad(twin.sum(), [w], allow_unused=True) == (None,)


@pytest.mark.parametrize("wrap", [float, np.float32, str, lambda k: [k], np.atleast_1d])
def test_ranks_that_pass_other_arguments_are_told(wrap):
    def body(ctx):
        x = sm.ones((2,), sm.ProcessMesh(ctx, (2,)), "S0")
        op = sm.custom_op("i->i")(lambda x, option: x)
        op(x, wrap(1)).gather()
        with pytest.raises(sm.CommError, match="disagree"):
            op(x, wrap(ctx.rank)).gather()

    sm.run_threads(2, body)


def test_a_gradient_cannot_spoil_another():
    scale = sm.custom_op("i->i")(lambda x, by: x * by)
    scale.gradient(lambda dout, x, by: dout * by)
    u, w = sm.ones((2,)).requires_grad_(), sm.ones((2,)).requires_grad_()
    by = np.full(2, 2, np.float32)
    y = scale(w, by)
    by[:] = 5
    y.sum().backward()
    for loss in [lambda: u * w.grad + w, lambda: w + u * w.grad]:
        u.grad, before = None, w.grad.tolist()
        loss().sum().backward()
        assert u.grad.tolist() == before
    assert w.grad.tolist() == [4, 4]
    scale.gradient(lambda dout, x, by: dout.mul_(by))
    with pytest.raises(ValueError, match="read-only"):
        (scale(w, by) + u).backward(sm.ones((2,)))


def test_gradients_stay_where_pytorch_keeps_them():
    w = sm.ones((2,))
    w.requires_grad = True
    w.grad = buffer = sm.zeros((2,))
    y = w * 3
    w.requires_grad_(False).requires_grad_()
    with sm.no_grad():
        hidden = y[1:]
    with pytest.raises(ValueError, match="taken under no_grad"):
        hidden *= 2
    y.sum().backward()
    assert buffer.tolist() == copy.deepcopy(w).grad.tolist() == [3, 3]
    assert w.requires_grad_(False).grad.tolist() == [3, 3]


def test_outputs_that_overlap_or_are_narrow():
    x = sm.ones((3, 5000))
    assert sm.find_op("sum")(x, 1, out=x[2, :3]).tolist() == [5000] * 3
    w = sm.from_dlpack(np.float32([-20, 12])).requires_grad_()
    sm.exp(w, out=sm.zeros((2,), dtype=sm.float16)).backward(sm.ones((2,)))
    np.testing.assert_allclose(w.grad.numpy(), np.exp([-20, 12]), rtol=1e-6)


def test_no_gradient_is_dropped_in_silence(tmp_path):
    w = sm.ones((2,)).requires_grad_()
    w.to(sm.float8_e4m3fn).to(sm.float32).sum().backward()
    assert w.grad.tolist() == [1, 1]
    sm.save_npy(tmp_path / "w.npy", w * 2)
    with pytest.raises(ValueError, match="requires a gradient"):
        sm.load_npy_into(tmp_path / "w.npy", w * 3)
    sm.load_npy_into(tmp_path / "w.npy", w)
    assert w.tolist() == [2, 2]


@on_mesh(3)
def test_ranks_outside_a_mesh_follow_a_dense_leaf(world):
    mesh = sm.ProcessMesh(world.context, (2,), ranks=[0, 1])
    x, w = sm.ones((2,), mesh, "S0"), sm.ones((2,)).requires_grad_()
    prepared = sm.prepare_data(x, sm.ArgNeeds(dtype=sm.float64, access="out"))
    sm.write_back(x, prepared.copy_(w * 2))
    x.sum().backward()
    assert w.grad.tolist() == [2 * (world.context.rank < 2)] * 2


def test_the_peers_of_a_rank_that_leaves_hear_of_its_kernels_error():
    source = """
        import numpy as np

        @sm.custom_op("...->...")
        def picky(x):
            if x.numpy().max() > 1:
                raise ValueError("too large")
            return x.numpy()

        def body(ctx):
            x = sm.distribute(np.arange(4.0), sm.ProcessMesh(ctx, 2), "S0")
            try:
                picky(x).gather()
            except ValueError:
                assert ctx.rank == 1
            except sm.CommError as error:
                print(error, flush=True)

        ctx = sm.init(device="cpu", timeout=60)
        sm.run_threads(2, body, timeout=60) if ctx.world_size == 1 else body(ctx)
    """
    # Under MPI, a context that has failed makes the job's status an error.
    for heard in (succeed(*python(source)), call(*python(source, ranks=2)).stdout):
        assert "rank 1 has already finished; earlier, rank 1 failed in picky" in heard
        assert "ValueError: too large" in heard

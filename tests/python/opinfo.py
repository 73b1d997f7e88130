"""Runs PyTorch's OpInfo samples here, dense and sharded along each dim: values and gradients.

As a program it runs them all, or those of the ops that it is given, and prints a report.
"""

import itertools
import operator
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import stridemesh as sm
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from jobs import on_ranks

RANKS = 3

# OpInfo's name, and ours where that differs. None marks another op that has one of our names.
RENAMED = {
    "__rdiv__": "__rtruediv__",
    "linalg.vector_norm": "vector_norm",
    "view_as_real": "as_real",
    "view_as_complex": "as_complex",
    "nn.functional.unfold": None,
    "bool": None,
    "bfloat16": None,
}

# Where OpInfo passes the arguments in another order than PyTorch's function of our name takes.
REORDERED = {
    "where": lambda f: lambda x, condition, other: f(condition, x, other),
    "einsum": lambda f: lambda operands, equation: f(equation, *operands),
}

# Their values are not defined, or are random. Other tests check ours.
ONLY_SHAPES = {"empty", "empty_like", "randn", "multinomial"}

# The calls that may be refused: a reason, and what the op's name and the error must match.
REFUSALS = {
    "a dim of a tensor with no dims": r"^(index_select|transpose|unfold|mT) .*\b0 dims",
    "a bool for dim, which is PyTorch's unbiased": r"^(var|std)\w* .*integer, not bool",
    "matrix norms by name": r"^norm .*not str",
    "an empty vector joined to a matrix": r"^cat .*with 1 dims",
    "to() with copy and memory_format": r"^to .*incompatible function arguments",
    "probabilities as the target of cross_entropy": r"^cross_entropy .*do not fit a target",
    "complex silu": r"^silu .*complex128",
    "dropout in attention": r"^scaled_dot_product_attention .*dropout_p",
}

# In the dtypes that have no gradients here, or round coarsely, there are more.
OTHER_REFUSALS = {
    "a dtype that the op lacks": r"there is no (kernel|arithmetic)|^randn .*complex",
    "a fraction times integers": r"a factor for int32 must be an integer",
    "scatter that multiplies": r"^scatter .*not 'multiply'",
}

# Where PyTorch is no oracle, and why.
NOT_COMPARED = {
    ("arange", torch.int32): "it truncates a fractional start and step before it adds them",
    ("einsum", torch.int32): "it widens some sums of integers and not others",
    ("div.trunc_rounding", torch.bfloat16): "it rounds the quotient before it truncates",
    ("nn.functional.nll_loss", torch.bfloat16): "it adds in bfloat16",
}


def own_function(name):
    own = RENAMED.get(name, name.removeprefix("nn.functional."))
    if own is None or "." in own:
        return None
    if name in ("T", "mT"):
        return operator.attrgetter(name)
    if own.startswith("__") and hasattr(sm.DenseTensor, own):
        return lambda x, *rest: getattr(x, own)(*rest)
    function = getattr(sm, own, None)
    return REORDERED.get(name, lambda f: f)(function) if callable(function) else None


# These samples read past their tensor into its storage, which a copy does not have.
OPS = [op for op in op_db if own_function(op.name) and op.variant_test_name != "partial_views"]


def is_tensor(value):
    return isinstance(value, torch.Tensor | sm.DenseTensor | sm.DistTensor)


def tensors_in(value):
    return [x for x in tree_leaves(value) if is_tensor(x)]


def plain(x):
    """A copy as an array, in which bfloat16 is float32."""
    if isinstance(x, torch.Tensor):
        x = x.detach().resolve_conj()
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy().copy()
    x = x.to_dense() if isinstance(x, sm.SelectedRows) else x.detach()
    return np.array((x.to(sm.float32) if x.dtype == sm.bfloat16 else x).numpy())


class Case:
    """One sample, with PyTorch's results and gradients."""

    def __init__(self, op, sample, dtype):
        self.name = op.name
        # Unless a sort is stable, the indices of equal elements are anyone's choice.
        is_stable = sample.kwargs.get("stable") or dtype == torch.float64
        self.may_tie = op.name in ("sort", "argsort", "topk", "kthvalue") and not is_stable
        self.title = f"{op.full_name} {sample.summary()}"
        kwargs = sample.kwargs
        self.arguments = tree_map(self.frozen, ((sample.input, *sample.args), kwargs))
        self.only_shapes = op.name in ONLY_SHAPES or (
            kwargs.get("dropout_p", 0) > 0
            or ("dropout" in op.name and kwargs.get("training", True))
        )
        self.tolerance = {torch.bfloat16: 4e-2, torch.float32: 1e-4}.get(dtype, 1e-7)
        results = op.op(sample.input, *sample.args, **sample.kwargs)
        self.is_number = isinstance(results, int | float | complex)
        results = [torch.tensor(np.array(results))] if self.is_number else tensors_in(results)
        self.results = [(plain(y), str(y.dtype).removeprefix("torch.")) for y in results]

        inputs = tensors_in(((sample.input, *sample.args), kwargs))
        self.douts, self.grads = {}, {}
        outputs = {i: y for i, y in enumerate(results) if y.requires_grad}
        leaves = {i: x for i, x in enumerate(inputs) if x.requires_grad}
        if outputs and leaves and not self.only_shapes:
            douts = [torch.randn_like(y) for y in outputs.values()]
            grads = torch.autograd.grad(
                [*outputs.values()], [*leaves.values()], douts, materialize_grads=True
            )
            self.douts = dict(zip(outputs, douts, strict=True))
            self.grads = {i: plain(g.to_dense()) for i, g in zip(leaves, grads, strict=True)}

    def frozen(self, value):
        if not is_tensor(value):
            return value
        return value.detach().clone(memory_format=torch.contiguous_format)

    def layouts(self):
        ndim = max((x.ndim for x in tensors_in(self.arguments)), default=0)
        return [None, *range(max(ndim, 1))]

    def close(self, found, expected, what):
        tolerance = self.tolerance if expected.dtype.kind in "fc" else 0
        if expected.dtype == np.float32:
            tolerance = max(tolerance, 1e-5)
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=what, strict=True)

    def check(self, mesh, dim):
        """Shards each tensor along `dim`, counted round its own dims, or leaves them dense."""

        def placed(x):
            if not is_tensor(x):
                return x
            own = sm.clone(sm.from_dlpack(x))
            if dim is None:
                return own
            return sm.distribute(own, mesh, [sm.Shard(dim % x.ndim) if x.ndim else sm.Replicate()])

        args, kwargs = tree_map(placed, self.arguments)
        inputs = tensors_in((args, kwargs))
        for i in self.grads:
            inputs[i].requires_grad_()
        if self.name == "zero_":
            args = (args[0].clone(),)
        results = own_function(self.name)(*args, **kwargs)
        results = [sm.clone(np.array(results))] if self.is_number else tensors_in(results)
        # Everything is fetched before the first comparison, so that the ranks stay in step.
        values = [plain(y) for y in results]
        used = [i for i in self.douts if results[i].requires_grad]
        if used:
            sm.backward([results[i] for i in used], [placed(self.douts[i]) for i in used])
        grads = {i: None if inputs[i].grad is None else plain(inputs[i].grad) for i in self.grads}

        assert len(results) == len(self.results), f"there are {len(results)} results"
        for y, found, (expected, dtype) in zip(results, values, self.results, strict=True):
            assert (y.shape, str(y.dtype)) == (expected.shape, dtype), f"{y.shape} of {y.dtype}"
            if not self.only_shapes and not (self.may_tie and dtype == "int64"):
                self.close(found, expected, "the values")
        for i, expected in self.grads.items():
            found = np.zeros_like(expected) if grads[i] is None else grads[i]
            self.close(found, expected, f"the gradient of tensor {i}")


def cases_of(op, dtype, most=None):
    """Seeded, so a failure repeats."""
    torch.default_generator.manual_seed(0)
    random.seed(0)
    needs_grad = op.supports_autograd and dtype in (torch.float64, torch.complex128)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        drawn = op.sample_inputs_func(op, "cpu", dtype, needs_grad)
        samples = list(itertools.islice(drawn, most and 20 * most))
        if most is not None:
            samples = random.Random(op.full_name).sample(samples, min(most, len(samples)))
        return [Case(op, sample, dtype) for sample in samples]


def main_dtype(op):
    usual = (torch.float64, torch.int64, torch.complex128, torch.float32)
    return next(dtype for dtype in usual if dtype in op.dtypes)


@dataclass
class Report:
    passed: int = 0
    refused: Counter = field(default_factory=Counter)
    wrong: list = field(default_factory=list)
    names: set = field(default_factory=set)  # Of the ops that passed a sample.

    def add(self, case, errors, reasons):
        """A sample passes in all its layouts, or is refused in all for one reason."""
        if not any(errors.values()):
            self.passed += 1
            self.names.add(case.name)
            return
        for reason, pattern in reasons.items():
            if all(
                isinstance(error, TypeError | ValueError | IndexError)
                and re.search(pattern, f"{case.name.rpartition('.')[2]} {error}", re.DOTALL)
                for error in errors.values()
            ):
                self.refused[reason] += 1
                return
        dim, error = next(item for item in errors.items() if item[1])
        self.wrong.append(f"{case.title}, sharded along {dim}: {type(error).__name__}: {error}")


def attempt(case, mesh, dim):
    try:
        case.check(mesh, dim)
    except (AssertionError, TypeError, ValueError, IndexError) as error:
        return error
    return None


def run_sharded(ops, most=None):
    report = Report()
    for op in ops:
        cases = cases_of(op, main_dtype(op), most)
        errors = [{None: attempt(case, None, None)} for case in cases]

        def on_rank(ctx, cases=cases, errors=errors):
            mesh = sm.ProcessMesh(ctx, RANKS)
            for case, own in zip(cases, errors, strict=True):
                for dim in case.layouts()[1:]:
                    if (error := attempt(case, mesh, dim)) or ctx.rank == 0:
                        own[dim] = error or own.get(dim)

        on_ranks(RANKS, on_rank)
        for case, own in zip(cases, errors, strict=True):
            report.add(case, own, REFUSALS)
    return report


def run_other_dtypes(ops, most=None):
    """Dense only. An op may lack a dtype, but must not be wrong in one."""
    report = Report()
    reasons = REFUSALS | OTHER_REFUSALS
    for op in ops:
        for dtype in (torch.bool, torch.int32, torch.bfloat16, torch.complex128):
            if dtype not in op.dtypes or (op.full_name, dtype) in NOT_COMPARED:
                continue
            for case in cases_of(op, dtype, most):
                report.add(case, {None: attempt(case, None, None)}, reasons)
    return report


def main(names):
    ops = [op for op in OPS if op.name in names or not names]
    is_wrong = False
    for title, run in (("sharded", run_sharded), ("other dtypes", run_other_dtypes)):
        report = run(ops)
        print(*report.wrong, sep="\n")
        print(
            f"{title}: {len(report.names)} names; {report.passed} samples passed, "
            f"{report.refused.total()} refused, {len(report.wrong)} wrong"
        )
        for reason, count in report.refused.most_common():
            print(f"  {count:4} {reason}")
        is_wrong |= bool(report.wrong)
    return int(is_wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

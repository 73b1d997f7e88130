"""The gradient of each op that apply() can differentiate, by the op's name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._core import DistTensor, _bridge

Grads = Sequence[DistTensor | None]


@dataclass(frozen=True)
class Rule:
    # grads(needed, dout, *args) gives one gradient per operand; None will do where none is needed.
    grads: Callable[..., Grads]
    # The places of the arguments that have a gradient. A list stands for its items.
    operands: tuple[int, ...] = (0,)
    # If so, the gradients do not depend on the operands' values.
    is_linear: bool = True
    takes_complex: bool = True


def _plain(name: str, operands: tuple[int, ...] = (0,), **traits: bool) -> Rule:
    """For an op whose NAME_grad takes its arguments as they are."""

    def grads(_: Sequence[bool], dout: Any, x: Any, *args: Any) -> Grads:
        result = getattr(_core, f"{name}_grad")(x, dout, *args)
        return [result] if isinstance(result, DistTensor) else list(result)

    return Rule(grads, operands, **traits)


def _as_entries(index: Any) -> tuple[Any, ...]:
    """Between brackets, a list is one array and not a list of them."""
    return index if isinstance(index, tuple) else (index,)


def _get_item(_: Sequence[bool], dout: DistTensor, x: DistTensor, index: Any) -> Grads:
    if _bridge.is_basic(index):
        return [_core.slice_grad(x, dout, index)]
    return [_core.index_get_grad(x, dout, _as_entries(index))]


def _put(
    needed: Sequence[bool], dout: DistTensor, x: DistTensor, index: Any, value: Any, adds: bool
) -> Grads:
    if needed[1]:
        return _core.index_put_grad(x, dout, index, value, adds)
    return [dout if adds else _core.copy_grad(x, dout).index_put_(index, 0), None]


def _set_item(
    needed: Sequence[bool], dout: DistTensor, x: DistTensor, index: Any, value: Any
) -> Grads:
    if not _bridge.is_basic(index):
        return _put(needed, dout, x, _as_entries(index), value, False)
    if needed[1]:
        return _core.setitem_grad(x, dout, index, value)
    grad = _core.copy_grad(x, dout)
    grad[index] = 0
    return [grad, None]


def _overwrite(needed: Sequence[bool], dout: DistTensor, x: DistTensor, value: Any) -> Grads:
    return _set_item(needed, dout, x, ..., value)


def _arithmetic(name: str, left: Callable[..., Any], right: Callable[..., Any]) -> Rule:
    """NAME_grad, or beside a constant the one term that is needed, from (dout, a, b)."""

    def grads(needed: Sequence[bool], dout: DistTensor, a: Any, b: Any) -> Grads:
        if all(needed):
            return list(getattr(_core, f"{name}_grad")(a, dout, b))
        if needed[0]:
            return [_core.copy_grad(a, left(dout, a, b)), None]
        return [None, _core.copy_grad(b, right(dout, a, b))]

    return Rule(grads, (0, 1), is_linear=name in ("add", "sub"), takes_complex=False)


def _matmul(needed: Sequence[bool], dout: DistTensor, a: Any, b: Any) -> Grads:
    """Beside a constant, such as a batch of data, one product is enough."""
    if all(needed) or getattr(a, "ndim", 0) < 2 or getattr(b, "ndim", 0) != 2:
        return _core.matmul_grad(a, dout, b)
    if needed[0]:
        return [_core.copy_grad(a, dout @ _core.transpose(b, 0, 1)), None]
    return [None, _core.copy_grad(b, _core.flatten(a, 0, -2).T @ dout.flatten(0, -2))]


def _reflected(rule: Rule) -> Rule:
    def grads(needed: Sequence[bool], dout: DistTensor, b: Any, a: Any) -> Grads:
        return rule.grads(needed[::-1], dout, a, b)[::-1]

    return Rule(grads, rule.operands, rule.is_linear, rule.takes_complex)


_VIEWS = """narrow select flip permute transpose diagonal unfold expand squeeze unsqueeze split
    unbind reshape flatten as_real as_complex real imag as_strided"""
_COPIES = "clone contiguous to reshard rebalance as_read_only __copy__ __deepcopy__ __pos__"
_CURVES = "gelu relu silu tanh sigmoid exp log sqrt softmax log_softmax cross_entropy"

RULES: dict[str, Rule] = {
    **{name: _plain(name) for name in _VIEWS.split()},
    "T": _plain("transpose"),
    "mT": Rule(lambda _, dout, x: [_core.transpose_grad(x, dout, -2, -1)]),
    "view": Rule(lambda _, dout, x, shape: [_core.view_grad(x, dout, dout.shape)]),
    "__iter__": _plain("unbind"),
    **{
        name: Rule(lambda _, dout, x, *args: [_core.copy_grad(x, dout)]) for name in _COPIES.split()
    },
    **{name: _plain(name) for name in ("cat", "stack", "index_get", "index_select", "embedding")},
    "__getitem__": Rule(_get_item),
    "__setitem__": Rule(_set_item, (0, 2)),
    "index_put_": Rule(_put, (0, 2)),
    "index_add_": _plain("index_add", (0, 3)),
    "copy_": Rule(_overwrite, (0, 1)),
    "fill_": Rule(_overwrite, (0, 1)),
    "zero_": Rule(lambda _, dout, x: _overwrite([True, False], dout, x, 0)[:1]),
    "add": _arithmetic("add", lambda g, a, b: g, lambda g, a, b: g),
    "sub": _arithmetic("sub", lambda g, a, b: g, lambda g, a, b: -g),
    "mul": _arithmetic("mul", lambda g, a, b: g * b, lambda g, a, b: g * a),
    "div": _arithmetic("div", lambda g, a, b: g / b, lambda g, a, b: -(g / b * a / b)),
    **{name: _plain(name, takes_complex=False) for name in ("neg", "sum", "mean")},
    **{name: _plain(name, is_linear=False, takes_complex=False) for name in _CURVES.split()},
    "matmul": Rule(_matmul, (0, 1), is_linear=False, takes_complex=False),
    "layer_norm": _plain("layer_norm", (0, 2, 3), is_linear=False, takes_complex=False),
}
RULES["__neg__"] = RULES["neg"]
for _name in ("add", "sub", "mul", "div", "matmul"):
    _operator = "truediv" if _name == "div" else _name
    RULES[f"__{_operator}__"] = RULES[_name]
    RULES[f"__r{_operator}__"] = _reflected(RULES[_name])

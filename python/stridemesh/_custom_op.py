"""Ops that are defined in Python."""

import copy
import functools
import inspect
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy

from ._core import DenseTensor, DistTensor, Op, _bridge

Function = Callable[..., Any]

# The keywords through which a kernel can ask for more.
_EXTRAS = ("out", "offset")


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _checksum(op: str, value: Any) -> int:
    """Of an argument that is no tensor, for the ranks to compare. An opaque object counts as 0."""
    if isinstance(value, DenseTensor | DistTensor):
        raise TypeError(f"[{op}] a tensor was passed for a parameter that has no term in the rule")
    if isinstance(value, numpy.ndarray | numpy.generic) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes())
    if isinstance(value, dict):
        return sum(_checksum(op, item) for item in value.items())
    if isinstance(value, list | tuple):
        value = str([_checksum(op, item) for item in value])
    is_plain = isinstance(value, str | bytes | int | float | complex | range | slice)
    return zlib.crc32(repr(value).encode()) if is_plain else 0


def _kept(value: Any) -> Any:
    """The gradient must not see a later change to an array or a list."""
    if type(value) in (list, tuple):
        return type(value)(map(_kept, value))
    return copy.copy(value) if isinstance(value, numpy.ndarray | dict) else value


class CustomOp:
    """An op that `custom_op()` has made of a kernel.

    Call it with the kernel's arguments, on dense or sharded tensors. The keyword `out` takes a
    tensor to write the result to, or a tuple of them.

    Example:
        On two ranks, with `mesh = sm.ProcessMesh(ctx, (2,))`, rank 0 prints:

        >>> @sm.custom_op("i->i")
        ... def double(x):
        ...     return 2 * x.numpy()
        >>> double(sm.arange(4, mesh, "S0")).tolist()
        [0, 2, 4, 6]
    """

    def __init__(self, kernel: Function, dims: str, mutates: Sequence[str], **rule: Any) -> None:
        functools.update_wrapper(self, kernel)
        self._kernel, self._name = kernel, kernel.__name__
        # The collector cannot see that the op holds the kernel's globals. But at exit Python clears
        # those of a module that is still alive, so that a context among them ends in order.
        self._module = sys.modules.get(kernel.__module__)
        everything = inspect.signature(kernel).parameters
        self._extras = [name for name, p in everything.items() if self._is_extra(p)]
        self._signature = inspect.Signature(
            [p for name, p in everything.items() if name not in self._extras]
        )
        inputs = dims.replace(" ", "").partition("->")[0]
        self._labels = {letter for letter in dims if letter.isalpha()}
        self._tensors = len(inputs.split(","))
        self._mutates = list(mutates)
        self._fields: dict[str, Any] = {
            **rule,
            "name": self._name,
            "params": self._parameters(inputs.split(",")),
            "dims": dims.replace("*", ""),
            "kernel": self._run_kernel,
            "composite": None,
            "gradient": None,
        }
        self._define()

    @staticmethod
    def _is_extra(parameter: inspect.Parameter) -> bool:
        return parameter.name in _EXTRAS and parameter.kind == parameter.KEYWORD_ONLY

    def _parameters(self, terms: list[str]) -> list[tuple[str, str]]:
        names = list(self._signature.parameters)
        if unknown := set(self._mutates) - set(names[: len(terms)]):
            raise ValueError(f"[{self._name}] {unknown.pop()!r} is no tensor parameter")
        if len(terms) > len(names):
            raise ValueError(
                f"[{self._name}] the rule has {len(terms)} inputs, but the kernel fewer"
            )
        kinds = []
        for term, p in zip(terms, self._signature.parameters.values(), strict=False):
            is_written = p.name in self._mutates
            plain = "written" if is_written else "optional" if p.default is None else "tensor"
            kinds.append("list" if term.startswith("*") else plain)
        return [*zip(names, kinds + ["object"] * len(names), strict=False), ("checksum", "object")]

    def _define(self, **fields: Any) -> None:
        self._fields.update(fields)
        for key in ("shapes", "check"):
            function = self._fields[key]
            fields[key] = function and functools.partial(self._call, function)
        self._op: Op = _bridge.define_op(**{**self._fields, **fields})

    def _call(self, function: Function, values: list[Any], *first: Any, **extras: Any) -> Any:
        named = dict(zip(self._signature.parameters, values[:-1], strict=True))
        bound = inspect.BoundArguments(self._signature, named)
        return function(*first, *bound.args, **bound.kwargs, **extras)

    def _run_kernel(
        self, values: list[Any], outputs: list[DenseTensor], offset_of: Callable[[str], int]
    ) -> None:
        extras: dict[str, Any] = {}
        if "out" in self._extras:
            extras["out"] = outputs[0] if len(outputs) == 1 else tuple(outputs)
        if "offset" in self._extras:
            extras["offset"] = {label: offset_of(label) for label in self._labels}
        returned = self._call(self._kernel, values, **extras)
        if "out" in extras or not outputs:
            return
        results = () if returned is None else _as_tuple(returned)
        shapes = [tuple(getattr(result, "shape", ())) for result in results]
        if shapes != [out.shape for out in outputs]:
            raise ValueError(
                f"[{self._name}] the kernel returned the shapes {shapes}, but the rule gives this "
                f"rank {[out.shape for out in outputs]}"
            )
        for out, result in zip(outputs, results, strict=True):
            out.copy_(result)

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"[{self._name}] {error}") from None
        bound.apply_defaults()
        values = list(bound.arguments.values())
        tensors, others = values[: self._tensors], _kept(values[self._tensors :])
        return self._op(*tensors, *others, _checksum(self._name, others), out=out)

    def gradient(self, function: Function) -> Function:
        """Gives the op a gradient. Use it as a decorator.

        Args:
            function: It is called as `function(dout, *arguments)` with the tensors as they were
                passed, and not with shards. With several results, `dout` is a tuple. It returns a
                gradient for each tensor, or None for one that never needs any.

        Returns:
            The function itself.

        Example:
            >>> @sm.custom_op("i->i")
            ... def square(x):
            ...     return x.numpy() ** 2
            >>> @square.gradient
            ... def square_gradient(dout, x):
            ...     return 2 * x * dout
            >>> x = sm.full(2, 3.0, requires_grad=True)
            >>> square(x).sum().backward()
            >>> x.grad.tolist()
            [6.0, 6.0]
        """

        def run(douts: list[Any], values: list[Any]) -> list[list[Any]]:
            found = self._call(function, values, douts[0] if len(douts) == 1 else tuple(douts))
            grads = _as_tuple(found)
            if len(grads) != self._tensors:
                raise ValueError(
                    f"[{self._name}] there are {len(grads)} gradients for {self._tensors} tensors"
                )
            return [[] if g is None else g if isinstance(g, list) else [g] for g in grads]

        self._define(gradient=run)
        return function

    def composite(self, function: Function) -> Function:
        """Gives the op a form that is written with other ops. Use it as a decorator.

        That form runs where the kernel would need a sharded dim gathered. If the op has no gradient
        function, autograd differentiates it.

        Args:
            function: It is called with the op's arguments, and returns the op's results.

        Returns:
            The function itself.

        Example:
            On two ranks, with `mesh = sm.ProcessMesh(ctx, (2,))`, rank 0 prints:

            >>> @sm.custom_op("i->i", unsharded="i")
            ... def centre(x):
            ...     return x.numpy() - x.numpy().mean()
            >>> @centre.composite
            ... def centre_without_gather(x):
            ...     return x - x.mean()
            >>> centre(sm.arange(4.0, mesh, "S0")).local().tolist()
            [-1.5, -0.5]
        """
        self._define(composite=lambda values: _as_tuple(self._call(function, values)))
        return function


def custom_op(
    dims: str,
    *,
    unsharded: str = "",
    reduce: str | None = None,
    mutates: Sequence[str] = (),
    accumulates: bool = False,
    shapes: Callable[..., Iterable[Any]] | None = None,
    dtypes: Iterable[Any] = (),
    check: Callable[..., object] | None = None,
) -> Callable[[Function], CustomOp]:
    """Makes an op for dense and sharded tensors of a kernel that works on one rank's parts.

    The kernel gets each tensor as a contiguous `DenseTensor`, and returns arrays or tensors. If it
    has the keyword-only parameter `offset`, that gets for each label the global index at which this
    rank's part begins. If it has `out`, it writes its results there.

    Args:
        dims: A term for each of the kernel's first parameters and for each result, with a letter
            for each dim, as in "...d,d->...d". A term that begins with `*` takes a list, and a
            parameter whose default is None may be left out.
        unsharded: The labels that the kernel must see all of.
        reduce: "sum", "prod", "max" or "min". An output that lacks a sharded label is then Partial
            under that op. Without it, the kernel sees all of such a label.
        mutates: The names of the tensors that the kernel writes.
        accumulates: Whether the kernel only adds to those, so that each rank can add its share.
        shapes: A function of the op's arguments that returns the global shapes of the new outputs.
            It is needed if a label is in no input.
        dtypes: The dtypes of the new outputs, by default that of the first tensor.
        check: A function of the op's arguments that raises for bad ones. Every rank runs it before
            any data moves.

    Returns:
        A decorator that turns the kernel into a `CustomOp`.

    Communicates:
        A call of the op first moves its tensors so that dims with one label are sharded alike, and
        reduces Partial ones.

    Raises:
        ValueError: The rule is malformed, or does not fit the kernel's parameters.

    Example:
        On two ranks, with `mesh = sm.ProcessMesh(ctx, (2,))`, rank 0 prints:

        >>> @sm.custom_op("i,i->", reduce="sum")
        ... def dot(a, b):
        ...     return a.numpy() @ b.numpy()
        >>> x = sm.arange(4.0, mesh, "S0")
        >>> dot(x, x).placements, dot(x, x).item()
        ([Partial('sum')], 14.0)
    """
    if not isinstance(dims, str):
        raise TypeError('[custom_op] it takes the dims, as in @custom_op("ij->ij")')
    return functools.partial(
        CustomOp,
        dims=dims,
        mutates=[mutates] if isinstance(mutates, str) else mutates,
        unsharded=unsharded,
        reduce=reduce,
        accumulates=accumulates,
        shapes=shapes,
        dtypes=list(dtypes),
        check=check,
    )

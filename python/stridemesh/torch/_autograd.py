"""apply(): stridemesh records the function's graph, and PyTorch sees that as one node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from .. import _core
from .._core import DenseTensor, DistTensor, DType, SelectedRows, _bridge
from .._grad_mode import no_grad, set_grad_enabled
from .._torch_memory import share, to_saved
from ._dtensor import leaves_ranks_out, own_dtype, share_dtensor, to_dtensor, wrap
from ._jobs import Job, job_of_context, job_of_group
from ._layouts import is_known_partial, layout_of

_OP = "apply"

# The ops that PyTorch's autocast runs in its narrow dtype, and those that it runs in float32.
_PRODUCTS = {"matmul", "linear", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_NARROW = {"cpu": _PRODUCTS, "cuda": _PRODUCTS | {"mv", "addmv"}}
_LOSSES = (
    "mse_loss l1_loss smooth_l1_loss huber_loss nll_loss kl_div binary_cross_entropy_with_logits"
)
_FLOAT32_ON_CPU = {"cross_entropy", "prod", *_LOSSES.split()}
_FLOAT32_ON_CUDA = """cumsum exp layer_norm log log_softmax pow reciprocal rsqrt softmax sum acos
    asin cosh sinh tan expm1 log1p log2 log10 softplus group_norm cosine_similarity dist cumprod
    logsumexp"""
_FLOAT32 = {"cpu": _FLOAT32_ON_CPU, "cuda": _FLOAT32_ON_CPU.union(_FLOAT32_ON_CUDA.split())}


class _TorchModes:
    """What each op inside apply() asks of PyTorch."""

    is_grad_enabled = torch.is_grad_enabled

    @staticmethod
    def check_operand(op: str, operand: object) -> None:
        if isinstance(operand, torch.Tensor) and operand.requires_grad:
            raise TypeError(
                f"[{_OP}] {op} got a torch tensor that needs a gradient; pass it to apply() as a "
                "DTensor, or detach() it"
            )

    @staticmethod
    def autocast_dtype(op: str, device: str) -> DType | None:
        kind = device.partition(":")[0]
        if kind not in _FLOAT32 or not torch.is_autocast_enabled(kind):
            return None
        if op in _NARROW[kind]:
            return own_dtype(op, torch.get_autocast_dtype(kind))
        return DType.float32 if op in _FLOAT32[kind] else None


def _without_foreign_partials(tensor: DTensor) -> DTensor:
    """Reduces what stridemesh has no Partial for, such as the result of DTensor's norm()."""
    kept = [
        Replicate() if p.is_partial() and not is_known_partial(p) else p for p in tensor.placements
    ]
    return tensor if tuple(kept) == tensor.placements else tensor.redistribute(placements=kept)


class _Leaf:
    """An input that needs a gradient. It keeps no memory alive."""

    def __init__(self, tensor: DTensor, x: DistTensor) -> None:
        self.handle: DistTensor = _bridge.graph_handle(x)
        # As in DTensor, the gradient of a Partial tensor is replicated.
        self._placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
        self._attr = layout_of(_OP, tensor).reduced().on(x.mesh)
        self._device_mesh = tensor.device_mesh

    def gradient(self, grad: Any) -> DTensor | None:
        if grad is None:
            return None
        if isinstance(grad, SelectedRows):
            grad = grad.to_dense()
        if grad.dist_attr != self._attr:
            grad = _bridge.moved_to(_OP, grad, self._attr)
        return wrap(grad, self._device_mesh, self._placements)


@dataclass
class _Graph:
    """Results that share nodes. Others get a node of their own, and so their own backward()."""

    places: list[int]
    nodes: set[int]
    leaves: set[int]


def _incoming(output: DistTensor, grad: torch.Tensor) -> DistTensor:
    if not isinstance(grad, DTensor):
        raise TypeError(f"[{_OP}] a result's gradient must be a DTensor, not a plain tensor")
    job, grad = job_of_context(_OP, output.context), _without_foreign_partials(grad)
    if leaves_ranks_out(job, grad.device_mesh):
        grad = grad.clone(memory_format=torch.contiguous_format)
    return share_dtensor(_OP, job, grad)  # type: ignore[arg-type]


class _Apply(torch.autograd.Function):
    """A graph that has already run."""

    @staticmethod
    def forward(
        ctx: Any, outputs: list[DistTensor], leaves: list[_Leaf], *_: DTensor
    ) -> tuple[DTensor, ...]:
        ctx.outputs, ctx.leaves = [_bridge.graph_handle(x) for x in outputs], leaves
        ctx.shards, ctx.versions = _bridge.SavedShards(outputs), []
        saved = []
        # Every rank saves as many tensors, so that a checkpoint's recomputation ends alike on all.
        for x in ctx.shards.take():
            tensor, counters = (torch.empty(0), []) if x is None else to_saved(x)
            saved.append(tensor)
            ctx.versions += [(counter, counter._version) for counter in counters]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(to_dtensor(x.detach()) for x in outputs)

    @staticmethod
    def backward(ctx: Any, *douts: torch.Tensor | None) -> tuple[DTensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                f"[{_OP}] there are no second derivatives; drop create_graph=True"
            )
        given = [(x, dout) for x, dout in zip(ctx.outputs, douts, strict=True) if dout is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        shards = [share(_OP, t.contiguous()) if t.numel() else None for t in ctx.saved_tensors]
        # PyTorch's own check would miss hooks and DTensors, and raise only on the rank that wrote.
        is_written = any(counter._version != seen for counter, seen in ctx.versions)
        try:
            ctx.shards.put_back(shards, is_written)
            grads = _core.grad(
                [x for x, _ in given],
                [leaf.handle for leaf in ctx.leaves],
                [_incoming(*pair) for pair in given],
                retain_graph=True,
                allow_unused=True,
            )
        except _core.OverwrittenError as error:
            raise RuntimeError(str(error).replace("[grad]", f"[{_OP}]")) from None
        finally:
            ctx.shards.drop()
        return None, None, *map(_Leaf.gradient, ctx.leaves, grads)


class _Call:
    """Turns the arguments of one apply() into leaves, and its results into DTensors."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._inputs: list[DistTensor] = []
        self._leaves: dict[int, tuple[_Leaf, DTensor]] = {}

    def enter(self, original: DTensor) -> DistTensor:
        tensor = _without_foreign_partials(original)
        x = share_dtensor(_OP, self._job, tensor)
        if tensor is not original:
            x = x.as_read_only()
        if tensor.requires_grad and torch.is_grad_enabled():
            try:
                x.requires_grad_()
            except ValueError:  # It overlaps itself, as after expand().
                x = x.clone().as_read_only().requires_grad_()
            _, (node,) = _bridge.node_ids(x)
            self._leaves[node] = _Leaf(tensor, x), tensor
        self._inputs.append(x)
        return x

    def _graphs(self, results: list[Any]) -> list[_Graph]:
        graphs: list[_Graph] = []
        for place, x in enumerate(results):
            if not isinstance(x, DistTensor | DenseTensor) or not x.requires_grad:
                continue
            if isinstance(x, DenseTensor):
                raise NotImplementedError(
                    f"[{_OP}] a dense result, such as that of gather(), has no gradient; return a "
                    "DistTensor, or detach() it"
                )
            nodes, leaves = _bridge.node_ids(x)
            if not leaves:  # All that had a gradient has been overwritten.
                continue
            if not self._leaves.keys() >= set(leaves):
                raise TypeError(
                    f"[{_OP}] a result depends on a tensor that requires a gradient and is no "
                    "argument; pass it to apply() as a DTensor, or detach() it"
                )
            own = _Graph([place], set(nodes or leaves), set(leaves))
            for other in [graph for graph in graphs if not graph.nodes.isdisjoint(own.nodes)]:
                graphs.remove(other)
                own = _Graph(
                    other.places + own.places, other.nodes | own.nodes, other.leaves | own.leaves
                )
            graphs.append(own)
        return graphs

    def leave(self, results: list[Any]) -> list[Any]:
        if any(_bridge.node_ids(x)[0] for x in self._inputs):
            raise ValueError(
                f"[{_OP}] fn has changed an input in a way that autograd cannot follow; write to a "
                "clone()"
            )
        graphs = self._graphs(results) if torch.is_grad_enabled() else []
        # Autograd would not know that two of its tensors share memory, and miss a write to one.
        bases = {_bridge.base_of(x) for x in self._inputs}
        for place, x in enumerate(results):
            if isinstance(x, DistTensor):
                if graphs and x.requires_grad and _bridge.base_of(x) in bases:
                    results[place] = x.as_read_only()  # to_dtensor() copies it.
                bases.add(_bridge.base_of(x))
        with no_grad():
            for graph in graphs:
                leaves, tensors = zip(*map(self._leaves.get, sorted(graph.leaves)), strict=True)
                outputs = _Apply.apply([results[i] for i in graph.places], leaves, *tensors)
                for place, output in zip(graph.places, outputs, strict=True):
                    results[place] = output
            return [to_dtensor(x) if isinstance(x, DistTensor) else x for x in results]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def apply(
    fn: Callable[..., Any], *args: Any, process_group: dist.ProcessGroup | None = None
) -> Any:
    """Runs a function of DistTensors on DTensors, as one node of PyTorch's autograd.

    Gradients come back in the placements of the inputs. The ops in the function obey
    `torch.no_grad()` and `torch.autocast`.

    Args:
        fn: The function. It gets a `DistTensor` for each DTensor among the arguments.
        *args: Its arguments. DTensors may lie in lists, tuples and dicts, and anything else is
            passed as it is.
        process_group: The group whose context is used, by default the whole job.

    Returns:
        What `fn` returns, with a DTensor for each `DistTensor`.

    Aliases:
        The DistTensors are on the memory of the DTensors. A result that needs a gradient and is a
        view of an input is copied.

    Communicates:
        What the ops in `fn` do. A result whose layout DTensor cannot express is resharded.

    Raises:
        NotImplementedError: A gradient is needed of an op that has none.
        TypeError: `fn` captures a tensor that needs a gradient, in place of getting it as an
            argument.
        ValueError: `fn` writes to an input in a way that needs a gradient.

    Example:
        >>> x = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]).requires_grad_()
        >>> y = smt.apply(lambda x: 3 * x[::-2], x)
        >>> y.sum().backward()
        >>> y.full_tensor().tolist(), x.grad.full_tensor().tolist()
        ([9.0, 3.0], [0.0, 3.0, 0.0, 3.0])
    """
    if not callable(fn):
        raise TypeError(f"[{_OP}] fn must be a function, not {type(fn).__name__}")
    call = _Call(job_of_group(_OP, process_group))
    inputs = tree_map_only(DTensor, call.enter, args)
    try:
        with set_grad_enabled(True):
            results, structure = tree_flatten(_bridge.call_with_modes(_TorchModes, fn, inputs))
    except _core.NoGradientError as error:  # From an op such as local().
        raise NotImplementedError(f"{error} (in {_OP}, it has no gradient)") from error
    return tree_unflatten(call.leave(results), structure)

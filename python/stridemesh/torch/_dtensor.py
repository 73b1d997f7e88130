"""Between DTensor and DistTensor."""

import contextlib
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from .._core import DenseTensor, DistAttr, DistTensor, DType, _bridge
from .._torch_memory import share, to_torch
from ._jobs import Job, job_of_context, job_of_group
from ._layouts import Layout, layout_of, nearest_placements


def own_dtype(op: str, dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in DType.__members__:
        raise TypeError(f"[{op}] the dtype {dtype} is not supported")
    return DType[name]


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def local_of(op: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type not in ("cpu", "cuda"):
        raise TypeError(f"[{op}] the tensor is on the device '{tensor.device}', not a CPU or GPU")
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def shard_of(op: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> DenseTensor:
    """A plain tensor, or the shard of a DTensor, which should have `shape`."""
    shard = share(op, local_of(op, tensor), tensor if isinstance(tensor, DTensor) else None)
    # FSDP gives an empty shard the shape (0, 0), whatever its other dims are.
    return shard.view(shape) if shard.numel() == math.prod(shape) == 0 else shard


def leaves_ranks_out(job: Job, device_mesh: DeviceMesh) -> bool:
    """Whether a rank of the job may hold such a DTensor and no shard of it."""
    return not set(device_mesh._get_root_mesh().mesh.flatten().tolist()) >= set(job.global_ranks)


def from_contiguous_shards(
    shard: DenseTensor | None, attr: DistAttr, dtype: DType, device: str
) -> DistTensor:
    """With no message, since every rank knows the strides."""
    x: DistTensor = _bridge.from_contiguous_shards(shard, attr, dtype, device)
    return x


def _from_shards(op: str, tensor: DTensor, attr: DistAttr) -> DistTensor:
    try:
        shard = shard_of(op, tensor, attr.local_shape(attr.mesh.context.rank))
    except (TypeError, ValueError):
        # A rank still takes part, so that the others raise too instead of waiting.
        with contextlib.suppress(ValueError):
            _bridge.from_shards(op, None, attr)
        raise
    x: DistTensor = _bridge.from_shards(op, shard, attr)
    return x


def share_dtensor(op: str, job: Job, tensor: DTensor) -> DistTensor:
    layout = layout_of(op, tensor)
    return layout.averaged(op, _share_shards(op, job, tensor, layout))


def _share_shards(op: str, job: Job, tensor: DTensor, layout: Layout) -> DistTensor:
    dtype = own_dtype(op, tensor.dtype)
    local_of(op, tensor)
    mesh = job.process_mesh(op, tensor.device_mesh)
    attr = layout.on(mesh)
    # Strides decide how data travels, and a rank outside the mesh is not told any.
    must_be_contiguous = leaves_ranks_out(job, tensor.device_mesh)
    if not must_be_contiguous or tensor.is_contiguous():
        if mesh.coordinate is None:
            return from_contiguous_shards(None, attr, dtype, tensor.device_mesh.device_type)
        x = _from_shards(op, tensor, attr)
        if not must_be_contiguous:
            return x
        if x.is_contiguous():
            shared = from_contiguous_shards(x.local(), attr, dtype, x.device)
            return shared.as_read_only() if x.is_read_only else shared
    raise ValueError(
        f"[{op}] a DTensor on only some of the ranks must have contiguous shards, but this one of "
        f"shape {tuple(tensor.shape)} does not; call clone(memory_format=torch.contiguous_format)"
    )


def from_dtensor(tensor: DTensor, process_group: dist.ProcessGroup | None = None) -> DistTensor:
    """Returns a `DistTensor` on the memory of a DTensor. No gradient flows through it.

    Args:
        tensor: The DTensor.
        process_group: The group whose context is used, by default the whole job.

    Returns:
        A tensor with the same shape, dtype and layout. A rank outside the mesh gets the metadata.

    Aliases:
        Writes to either tensor are seen by the other. If PyTorch frees or replaces the memory, ops
        raise ValueError. `Partial("avg")` gives a read-only copy.

    Communicates:
        No tensor data. The ranks of the mesh call it together, and check that their shards fit.

    Raises:
        TypeError: `tensor` is not a DTensor.
        ValueError: The shards do not fit, or stridemesh lacks a placement. Call `redistribute()`
            first.

    Example:
        >>> tensor = distribute_tensor(torch.arange(8), mesh, [Shard(0)])
        >>> smt.from_dtensor(tensor)[1::3] = 0
        >>> tensor.full_tensor()
        tensor([0, 0, 2, 3, 0, 5, 6, 0])
    """
    op = "from_dtensor"
    if not isinstance(tensor, DTensor):
        raise TypeError(f"[{op}] tensor must be a DTensor, not {type(tensor).__name__}")
    return share_dtensor(op, job_of_group(op, process_group), tensor)


def _with_counter(tensor: DTensor, counter: torch.Tensor) -> DTensor:
    """The same DTensor on counter's version counter, where a new one would have its own."""
    counted = torch.Tensor._make_subclass(DTensor, counter)
    counted.data = tensor
    counted._spec, counted._local_tensor = tensor._spec, tensor._local_tensor
    return counted


def wrap(x: DistTensor, device_mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """For placements that give x's layout."""
    strides = _bridge.strides_of(x)
    # PyTorch has no negative strides and no read-only tensors.
    if x.is_read_only or any(s < 0 and size > 1 for s, size in zip(strides, x.shape, strict=True)):
        x = x.clone()
        strides = _bridge.strides_of(x)
    shard, counter = x.local(), None
    if shard is None:
        nothing = (0,) if x.ndim > 0 else ()
        local = torch.zeros(nothing, dtype=torch_dtype(x.dtype), device=device_mesh.device_type)
    else:
        # The shards that from_local() was given have strides of their own.
        is_reversed = any(s < 0 and n > 1 for s, n in zip(shard.strides, shard.shape, strict=True))
        local, counter = to_torch(shard.clone() if is_reversed else shard)
    # DTensor.from_local() would give a tensor with no dims the shape (0,) outside the mesh.
    meta = TensorMeta(torch.Size(x.shape), tuple(map(abs, strides)), local.dtype)
    tensor = DTensor(local, DTensorSpec(device_mesh, tuple(placements), meta), requires_grad=False)
    return tensor if counter is None else _with_counter(tensor, counter)


def to_dtensor(x: DistTensor, device_mesh: DeviceMesh | None = None) -> DTensor:
    """Returns a DTensor with the value of a `DistTensor`. No gradient flows through it.

    Args:
        x: The tensor, in a context that `context()` has made.
        device_mesh: The mesh of the result, by default the one that `x.mesh` came from. If there is
            none, all ranks of the job must call, to make one.

    Returns:
        A DTensor in the nearest layout that DTensor can express.

    Aliases:
        It is on the memory of `x` if DTensor can express the layout, unless `x` is read-only or has
        a negative stride.

    Communicates:
        A tensor that is ragged, reversed, held by one rank, or block-cyclic unlike any
        `_StridedShard`, is resharded to the default shard boundaries.

    Raises:
        TypeError: `x` is not a `DistTensor`.
        ValueError: `device_mesh` has other ranks or another type of device than `x`.

    Example:
        >>> x = smt.from_dtensor(distribute_tensor(torch.arange(8), mesh, [Shard(0)]))
        >>> smt.to_dtensor(x[::-1]).to_local()
        tensor([7, 6])
    """
    op = "to_dtensor"
    if not isinstance(x, DistTensor):
        raise TypeError(f"[{op}] x must be a DistTensor, not {type(x).__name__}")
    # Inside apply() a gradient would be lost unnoticed, so local() refuses it below.
    if not _bridge.is_inside_apply():
        x = x.detach()
    job = job_of_context(op, x.context)
    device_type = torch.device(x.device).type
    if device_mesh is None:
        device_mesh = job.device_mesh(x.mesh, device_type)
    elif not isinstance(device_mesh, DeviceMesh):
        raise TypeError(
            f"[{op}] device_mesh must be a DeviceMesh, not {type(device_mesh).__name__}"
        )
    elif job.process_mesh(op, device_mesh) != x.mesh or device_mesh.device_type != device_type:
        raise ValueError(f"[{op}] x is on {x.mesh} and {x.device}, not on {device_mesh}")
    placements, attr = nearest_placements(x)
    return wrap(
        x if attr == x.dist_attr else _bridge.moved_to(op, x, attr), device_mesh, placements
    )

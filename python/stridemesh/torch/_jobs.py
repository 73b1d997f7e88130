"""The context of each process group, and the meshes of both libraries on it."""

import atexit
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._core import Context, ProcessMesh, _bridge, init
from .._torch_cuda import share_gpu
from ._link import Link


@dataclass
class Job:
    context: Context
    global_ranks: list[int]
    comm: str
    # Of copy_state_dict_(), the latest first.
    plans: list[Any] = field(default_factory=list)
    _device_meshes: dict[tuple[ProcessMesh, str], DeviceMesh] = field(default_factory=dict)

    def process_mesh(self, op: str, device_mesh: DeviceMesh) -> ProcessMesh:
        ranks = device_mesh.mesh.flatten().tolist()
        own = {rank: place for place, rank in enumerate(self.global_ranks)}
        if not own.keys() >= set(ranks):
            raise ValueError(
                f"[{op}] the mesh has the ranks {ranks}, but the process group only "
                f"{self.global_ranks}"
            )
        names = device_mesh.mesh_dim_names
        mesh = ProcessMesh(self.context, device_mesh.shape, names, [own[rank] for rank in ranks])
        self._device_meshes[mesh, device_mesh.device_type] = device_mesh
        return mesh

    def device_mesh(self, mesh: ProcessMesh, device_type: str) -> DeviceMesh:
        """The last one that stood for `mesh`, or a new one, which takes all ranks of the job."""
        if (mesh, device_type) not in self._device_meshes:
            ranks = torch.tensor([self.global_ranks[rank] for rank in mesh.ranks], device="cpu")
            self._device_meshes[mesh, device_type] = DeviceMesh(
                device_type, ranks.reshape(mesh.shape), mesh_dim_names=mesh.names or None
            )
        return self._device_meshes[mesh, device_type]


_jobs: dict[dist.ProcessGroup, Job] = {}
# Connections and process groups must close while Python's threads can still run.
atexit.register(_jobs.clear)


def _resolve(op: str, process_group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise ValueError(f"[{op}] call torch.distributed.init_process_group() first")
    group = dist.group.WORLD if process_group is None else process_group
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"[{op}] rank {dist.get_rank()} is not in the process group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"[{op}] process_group must be a ProcessGroup, not {type(group).__name__}")
    return group


def _is_destroyed(group: dist.ProcessGroup) -> bool:
    try:
        dist.get_backend(group)
    except ValueError:
        return True
    return False


def _start(
    group: dist.ProcessGroup,
    comm: str,
    timeout: float | None,
    staging_bytes: int | None,
    direct_copies: bool | None,
) -> Job:
    for old in [old for old in _jobs if _is_destroyed(old)]:
        del _jobs[old]
    gpu = None
    if (comm == "nccl" or "nccl" in dist.get_backend_config(group)) and torch.cuda.is_available():
        gpu = torch.cuda.current_device()
        share_gpu(gpu)
    ctx = _bridge.start(
        lambda seconds: Link(group, seconds), gpu, comm, timeout, staging_bytes, direct_copies
    )
    _jobs[group] = Job(ctx, dist.get_process_group_ranks(group), comm)
    return _jobs[group]


def job_of_group(op: str, process_group: dist.ProcessGroup | None) -> Job:
    group = _resolve(op, process_group)
    return _jobs.get(group) or _start(group, "auto", None, None, None)


def job_or_alone(op: str, process_group: dist.ProcessGroup | None) -> Job:
    """A program that has no process group is one rank."""
    if process_group is not None or dist.is_initialized():
        return job_of_group(op, process_group)
    device = "cpu"
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        share_gpu(torch.cuda.current_device())
        device = f"cuda:{torch.cuda.current_device()}"
    return Job(init(device, alone=True), [0], "auto")


def job_of_context(op: str, ctx: Context) -> Job:
    for job in _jobs.values():
        if job.context == ctx:
            return job
    raise ValueError(f"[{op}] {ctx} is not the one that stridemesh.torch.context() gives")


def context(
    process_group: dist.ProcessGroup | None = None,
    *,
    comm: Literal["auto", "gloo", "nccl"] | None = None,
    timeout: float | str | timedelta | None = None,
    staging_bytes: int | str | None = None,
    direct_copies: bool | None = None,
    renew: bool = False,
) -> Context:
    """Returns the `Context` of a PyTorch process group. It needs no MPI.

    The first call for a group makes the context, and later ones return it. The other functions of
    this module call it for you.

    Args:
        process_group: The group, by default the whole job.
        comm: How GPU memory travels: "nccl", "gloo" through the host, or "auto". That means NCCL if
            the group uses it and each rank has its own GPU, which is PyTorch's current one.
        timeout: How many seconds a rank waits for its peers, as in `stridemesh.init()`.
        staging_bytes: The most memory for packed messages, as in `stridemesh.init()`.
        direct_copies: Whether the ranks of a host copy through shared memory. It is on by default.
        renew: Whether to replace the group's context, as is needed after a `CommError`.

    Returns:
        A context whose ranks are those of the group.

    Communicates:
        All ranks of the group make the first call together, and each call with `renew`.

    Raises:
        ValueError: The group has a context with other options already.

    Example:
        >>> smt.context().world_size
        4
    """
    group = _resolve("context", process_group)
    seconds, staging = _bridge.read_limits(timeout, staging_bytes)
    transport = None if comm is None else str(comm).strip().lower()
    if renew or group not in _jobs:
        return _start(group, transport or "auto", seconds, staging, direct_copies).context
    job = _jobs[group]
    ctx = job.context
    if (
        transport not in (None, job.comm)
        or seconds not in (None, ctx.timeout)
        or staging not in (None, ctx.staging_bytes)
        or direct_copies not in (None, ctx.direct_copies)
    ):
        raise ValueError(
            f"[context] the group's context has comm='{job.comm}', a timeout of {ctx.timeout:g} s, "
            f"{ctx.staging_bytes} staging bytes and direct_copies={ctx.direct_copies}; pass "
            "renew=True for one with other options"
        )
    return ctx

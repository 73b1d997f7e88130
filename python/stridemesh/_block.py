"""The records that a Transfer takes. It checks them, so that all ranks hear of a mistake."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._core import DenseTensor, DistAttr, _Dims, _SupportsDLPack


class Block:
    """Says that an array is one box of a named global tensor, for a `Transfer` or a weight sync.

    Blocks may overlap, repeat on several ranks, or be missing on a rank. The call that takes a
    Block checks it, so that all ranks hear of a mistake. The arguments are kept as attributes.

    Args:
        local: An array or view of stridemesh, NumPy, PyTorch or another DLPack library. If it has
            fewer dims than `shape`, the box is one index wide in the first ones.
        name: The name of the global tensor.
        shape: The shape of the global tensor.
        offset: The global index of the box's first element.

    Aliases:
        `local` is not copied.

    Example:
        On two ranks, with `mesh = sm.ProcessMesh(ctx, (2,))`, rank 0 prints:

        >>> part = np.zeros(2)
        >>> block = sm.Block(part, "w", shape=(4,), offset=(1,))
        >>> sm.Transfer(ctx, [block], {"w": sm.arange(4, mesh, "S0")}).run()
        >>> part
        array([1., 2.])
    """

    __slots__ = ("local", "name", "offset", "shape")

    def __init__(
        self, local: "_SupportsDLPack", name: str, shape: "_Dims", offset: "_Dims"
    ) -> None:
        self.local = local
        self.name = name
        self.shape = shape
        self.offset = offset

    def __repr__(self) -> str:
        local = f"{type(self.local).__name__} of shape {tuple(getattr(self.local, 'shape', ()))}"
        return f"Block(<{local}>, {self.name!r}, shape={self.shape}, offset={self.offset})"


class NamedShard:
    """This rank's shard of the tensor `name`. It may have any strides."""

    __slots__ = ("attr", "local", "name")

    def __init__(self, local: "DenseTensor", name: str, attr: "DistAttr") -> None:
        self.local = local
        self.name = name
        self.attr = attr

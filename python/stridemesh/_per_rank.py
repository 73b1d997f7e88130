"""The mark of a checkpoint's entries that differ by rank."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class PerRank:
    """Marks an entry of a checkpoint that differs by rank, such as a random generator's state.

    Each rank saves its own value, and a load on as many ranks gives it back. On another number of
    ranks the load raises ValueError, unless it is told to `skip_per_rank`.

    Args:
        value: This rank's tensor or array. `stridemesh.torch` takes any entry but a DTensor. It is
            kept in the attribute `value`, which a load fills or replaces.

    Example:
        On two ranks, with `mesh = sm.ProcessMesh(ctx, (2,))`, rank 0 prints:

        >>> seed = np.array([10 + ctx.rank])
        >>> state = {"w": sm.ones(4, mesh, "S0"), "seed": sm.PerRank(seed)}
        >>> sm.save("state.safetensors", state)
        >>> seed[0] = 0
        >>> skipped = sm.load_into("state.safetensors", state)
        >>> seed
        array([10])
    """

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value: Any = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"

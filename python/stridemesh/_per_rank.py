"""The mark of a checkpoint's entries that differ by rank."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class PerRank:
    """An entry of a state that differs by rank, such as the state of a random generator.

    Each rank saves its own `value`, and a load on as many ranks gives it back. On another number of
    ranks the load raises ValueError, unless it is told to `skip_per_rank`.
    """

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value: Any = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"

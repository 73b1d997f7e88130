"""The named results of ops. The first op that returns one imports this."""

from typing import Any, NamedTuple


class ValuesAndIndices(NamedTuple):
    """What sort, topk, kthvalue, and max, min and median along a dim return."""

    values: Any
    indices: Any

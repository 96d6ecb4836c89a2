"""Regular ways to divide replicas into groups of one size."""

from __future__ import annotations

from paceline import _arguments, _native
from paceline._errors import UsageError


class Grouping:
    """Groups of `size` replicas, whose members are `stride` apart.

    Replica r is member `r // stride % size` of group `r // (stride * size) * stride + r % stride`,
    and `stride * size` must divide `replicas`. Groupings are equal if their groups are.
    """

    __module__ = "paceline"

    def __init__(self, replicas: int, stride: int = 1, size: int | None = None) -> None:
        counts = _count("replicas", replicas), _count("stride", stride)
        self._native = _native.Grouping(*counts, None if size is None else _count("size", size))

    @classmethod
    def all(cls, n: int) -> Grouping:
        """One group of all `n` replicas."""
        return cls(n)

    @classmethod
    def none(cls, n: int) -> Grouping:
        """Each replica by itself."""
        return cls(n, size=1)

    @classmethod
    def consecutive(cls, n: int, size: int) -> Grouping:
        """Groups of neighbours."""
        return cls(n, size=size)

    @classmethod
    def orthogonal(cls, n: int, size: int) -> Grouping:
        """Groups whose members are as far apart as can be."""
        return cls(n, n // cls.consecutive(n, size).size, size)

    @property
    def replicas(self) -> int:
        return self._native.numbers()[0]

    @property
    def stride(self) -> int:
        """For groups of one, always 1."""
        return self._native.numbers()[1]

    @property
    def size(self) -> int:
        return self._native.numbers()[2]

    @property
    def groups(self) -> list[list[int]]:
        return self._native.groups()

    def transpose(self, within: Grouping | None = None) -> Grouping:
        """Groups the replicas that hold the same position in their groups.

        This is also called the complement. With `within`, it is taken inside each of that one's
        groups. If the result has no one stride, a `UsageError` says so.
        """
        if not isinstance(within, Grouping | None):
            raise UsageError(f"within must be a Grouping, not {within!r}")
        return Grouping(*self._native.transpose(within._native if within else None).numbers())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grouping) and self._native.numbers() == other._native.numbers()

    def __hash__(self) -> int:
        return hash(self._native.numbers())

    def __reduce__(self) -> tuple[type[Grouping], tuple[int, int, int]]:
        return Grouping, self._native.numbers()

    def __repr__(self) -> str:
        return f"Grouping({self.replicas}, stride={self.stride}, size={self.size})"


def _count(name: str, value: int) -> int:
    count = _arguments.integer(name, value)
    if not 1 <= count < 2**32:
        raise UsageError(f"{name} must be from 1 to {2**32 - 1}, not {count}")
    return count

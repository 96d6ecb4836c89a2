"""The exceptions."""

from collections.abc import Iterable


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class Error(RuntimeError):
    """A call failed. `ranks` lists the ranks at fault, as the call's epoch numbers its world."""

    __module__ = "paceline"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: list[int] = list(ranks)


class UsageError(Error, ValueError):
    """The arguments are wrong. Nothing was sent."""

    __module__ = "paceline"


class MismatchError(Error):
    """The ranks' calls differ, or their sizes do not fit together. The minority is at fault."""

    __module__ = "paceline"


class PeerLostError(Error):
    """A trainer, a pod or a link is gone."""

    __module__ = "paceline"


class StallError(Error):
    """The timeout passed. The ranks at fault never made the call, or stopped in it."""

    __module__ = "paceline"


class NonFiniteError(Error):
    """In a job that checks, these ranks gave a NaN or an infinity. Later calls still work."""

    __module__ = "paceline"

"""How long work tells its caller where it is."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Called with what is being done and the finished share of it, from 0 to 1."""


def silent(activity: str, share: float) -> None:
    """Report no progress."""

"""Keeps alive the objects that a forked child inherits from its parent's unfinished calls."""

_kept: list[object] = []


def keep(inherited: object) -> None:
    """Never frees it. Freeing a CUDA tensor or future may call the driver, which ends a child."""
    _kept.append(inherited)

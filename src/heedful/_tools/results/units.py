"""The unit in which each of our metrics is kept, and the others that a file may state."""

_KEPT = {
    "latency": "us", "host time": "us", "clock time": "us", "first-call time": "s",
    "peak memory": "bytes",
}  # fmt: skip
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1.0}
_BYTES = {
    "bytes": 1.0, "B": 1.0, "kB": 1e3, "MB": 1e6, "GB": 1e9, "KiB": 2**10, "MiB": 2**20,
    "GiB": 2**30,
}  # fmt: skip


def unit_of(metric: str) -> str:
    """Nothing for a metric that is not ours."""
    return next((unit for name, unit in _KEPT.items() if metric.endswith(name)), "")


def factor(unit: str, kept: str) -> float:
    """What a value in `unit` is multiplied by. A `ValueError` says which units would do."""
    sizes = _SECONDS if kept in _SECONDS else _BYTES
    for name, size in sizes.items():
        if name.casefold() == unit.casefold():  # which also joins the two signs for micro
            return size / sizes[kept]
    raise ValueError(f"one of {', '.join(sizes)}")

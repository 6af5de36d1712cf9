"""A table of cases, and what we aim for on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from heedful._tools.bench.cases import Case
from heedful._tools.bench.decode import DecodeCase
from heedful._tools.bench.workloads import Passes, Workload

AnyCase = Case | DecodeCase | Workload
W = TypeVar("W", bound=Workload)
NEARLY_ALL = 0.95


class Target(NamedTuple):
    """Speed-ups on an H100, each over the fastest of `peers` on that case."""

    peers: tuple[str, ...]
    mean: float | None = None  # geometric
    least: float | None = None
    nearly_all: float | None = None
    tflops: float | None = None  # the least
    by_clock: bool = False
    only: str = ""  # counts the cases whose variant has this in it


@dataclass(frozen=True)
class Section:
    """One table."""

    title: str
    cases: Sequence[AnyCase]
    gpu_peers: tuple[str, ...]
    cpu_peers: tuple[str, ...] = ("sdpa",)
    targets: Sequence[Target] = ()
    by_kind: bool = False  # the table has a row for each variant, and not for each case


def with_passes(cases: Sequence[W], passes: Passes) -> list[W]:
    return [replace(case, passes=passes) for case in cases]

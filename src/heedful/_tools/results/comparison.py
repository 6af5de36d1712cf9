"""Whether a new run differs from an old one, case by case. docs/results.md gives the rules."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from heedful._tools.results.records import Key, Measurement

SIGNIFICANCE = 0.05  # for all cases together
# Changes that count without the rank test, which can prove nothing from a few samples:
APART_THRESHOLD = 0.15  # if every sample of one side lies beyond every sample of the other
GROSS_THRESHOLD = 1.0  # however noisy the samples are
MOST_SAMPLES = 500  # of a side, so that pairing them all stays quick
_HIGHER_IS_BETTER = ("bandwidth", "flops", "flop/s", "throughput", "speedup", "per second")
_LOWER_IS_BETTER = ("latency", "time", "memory")
# These follow the compile cache and the host's load more than the code.
_NEVER_GATING = ("first-call time", "host time", "clock time")


@dataclass(frozen=True)
class Change:
    key: Key
    verdict: str
    old: float | None = None  # medians
    new: float | None = None
    ratio: float | None = None  # new over old
    interval: tuple[float, float] | None = None  # of the ratio, at 95%
    note: str = ""

    @property
    def fails(self) -> bool:
        if self.key.metric.endswith(_NEVER_GATING):
            return False
        return self.verdict in ("slower", "larger", "newly wrong", "newly failing", "missing")


def pool(measurements: Iterable[Measurement]) -> dict[Key, Measurement]:
    """Join the samples of repeated records. One that is wrong or failed spoils the rest."""
    groups = defaultdict(list)
    for x in measurements:
        groups[x.key].append(x)
    return {key: _join(group) for key, group in groups.items()}


def _join(group: list[Measurement]) -> Measurement:
    if spoiled := [x for x in group if not x.samples]:
        return max(spoiled, key=lambda x: x.status == "wrong")
    return replace(group[0], samples=tuple(y for x in group for y in x.samples))


def compare(
    old: dict[Key, Measurement], new: dict[Key, Measurement], threshold: float,
    allow_missing: bool = False,
) -> list[Change]:  # fmt: skip
    timed = [key for key in new if key in old and old[key].samples and new[key].samples]
    tested = [key for key in timed if min(len(old[key].samples), len(new[key].samples)) > 1]
    significant = _holm({key: _rank_test(old[key].samples, new[key].samples) for key in tested})
    changes = {
        key: _judge(key, old[key].samples, new[key].samples, key in significant, threshold)
        for key in timed
    }
    if not allow_missing:
        changes |= {key: Change(key, "missing") for key in _missing(old, new)}
    keys = dict.fromkeys([*new, *old])
    return [changes.get(key) or _untimed(key, old.get(key), new.get(key)) for key in keys]


def _missing(old: dict[Key, Measurement], new: dict[Key, Measurement]) -> Iterator[Key]:
    """The rows that had samples, and that the new run should have too."""
    for key, x in old.items():
        if key in new or not x.samples:
            continue
        latency = new.get(key._replace(metric=f"{key.passes} latency"))
        # A case that failed has no other metrics, and PyTorch's are not the same as ours.
        if not latency or (latency.samples and latency.is_ours == x.is_ours):
            yield key


def _untimed(key: Key, old: Measurement | None, new: Measurement | None) -> Change:
    if new is None:
        return Change(key, "removed")
    if new.status == "wrong" and (old is None or old.status != "wrong"):
        return Change(key, "newly wrong", note=new.reason)
    if old is None:
        return Change(key, "added", note=new.reason)
    if old.samples:
        return Change(key, "newly failing", note=new.reason)
    return Change(key, "fixed" if new.samples else "not run", note=new.reason)


def _judge(
    key: Key, old: Sequence[float], new: Sequence[float], significant: bool, threshold: float
) -> Change:
    before, after = statistics.median(old), statistics.median(new)
    ratio, interval = after / before if before else math.inf if after else 1.0, None
    metric = key.metric.lower()
    is_size = "memory" in metric and "bandwidth" not in metric
    if min(len(old), len(new)) == 1:
        threshold = threshold if is_size else max(threshold, APART_THRESHOLD)
    elif min(*old, *new) > 0:
        ratio, interval = _shift(old, new)
    are_apart = min(new) > max(old) or max(new) < min(old)
    if significant or (are_apart and is_size):
        least = threshold
    else:
        least = max(threshold, APART_THRESHOLD if are_apart else GROSS_THRESHOLD)

    higher = any(word in metric for word in _HIGHER_IS_BETTER)
    is_same = all(_is_within(x, threshold) for x in interval or [ratio])
    verdict, note = "same" if is_same else "inconclusive", ""
    if _is_within(ratio, least):
        note = "too few samples to tell" * (are_apart and not _is_within(ratio, threshold))
    elif higher or any(word in metric for word in _LOWER_IS_BETTER):
        words = ("smaller", "larger") if is_size else ("faster", "slower")
        verdict = words[(ratio > 1) != higher]
    else:
        note = "it is not known whether more of this is better"
    return Change(key, verdict, before, after, ratio, interval, note)


def _is_within(ratio: float, change: float) -> bool:
    return 1 / (1 + change) < ratio < 1 + change


def _rank_test(old: Sequence[float], new: Sequence[float]) -> float:
    from scipy.stats import mannwhitneyu

    # The normal approximation's tail is far too heavy to single one case out of many.
    method = "exact" if max(len(old), len(new)) <= 50 else "asymptotic"
    return float(mannwhitneyu(old, new, method=method).pvalue)


def _holm(p_values: dict[Key, float]) -> set[Key]:
    significant: set[Key] = set()
    for key in sorted(p_values, key=p_values.__getitem__):
        if not p_values[key] * (len(p_values) - len(significant)) <= SIGNIFICANCE:
            break
        significant.add(key)
    return significant


def _shift(old: Sequence[float], new: Sequence[float]) -> tuple[float, tuple[float, float]]:
    """The median of all pairs' ratios, and the interval that the rank test leaves around it."""
    old, new = (sorted(x)[:: -(-len(x) // MOST_SAMPLES)] for x in (old, new))
    ratios = sorted(after / before for before in old for after in new)
    spread = math.sqrt(len(ratios) * (len(old) + len(new) + 1) / 12)
    rank = max(int(len(ratios) / 2 - 1.96 * spread) - 1, 0)
    return statistics.median(ratios), (ratios[rank], ratios[-1 - rank])

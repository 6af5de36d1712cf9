"""The search for one key's config: coordinate descent, in which a step must beat the noise."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from heedful._runtime.tuning.keys import Key
from heedful._runtime.tuning.space import Knobs, spell
from heedful._runtime.tuning.store import Entry
from heedful._tools.bench.processes import FailedError, Worker
from heedful._tools.search import measuring
from heedful._tools.search.compilers import Compilers
from heedful._tools.search.compiling import Recipe
from heedful._tools.search.measuring import Proposal

LEAST_GAIN = 0.01
# Of two equal configs, one wins 10 of 11 rounds less than once in 170 duels.
ROUNDS = 11
LOST_ROUNDS = 1
# Past the default's own, in registers of a thread. These are Inductor's limits.
MOST_SPILLS = {"nvidia": 16, "amd": 32}


class Descent:
    def __init__(self, path: Path, key: Key, measurer: Worker, compilers: Compilers) -> None:
        self.key, self._path, self._measurer, self._compilers = key, path, measurer, compilers
        self.counts: Counter[str] = Counter()  # "timed", "pruned" and "faulty"
        self.faults: list[str] = []
        self._tried: list[Knobs | None] = []
        self._usual: set[str] = set()
        self._usual_spills = 0

    def steps(self, earlier: Knobs | None) -> Iterator[Entry]:
        """The best so far, after each step. Raises `FailedError` if the default does not run."""
        best: Entry | None = None
        while best is None or not best.finished:
            centre = None if best is None else best.config
            proposals = self._measurer.ask(
                measuring.propose, self._path, self.key, centre, [earlier] if earlier else []
            )
            proposals = [x for x in proposals if x.knobs not in self._tried]
            self._tried += [x.knobs for x in proposals]
            self._compilers.start(recipe for x in proposals for recipe in x.recipes)
            if best is None:
                usual = 1e6 * self._time_default(proposals.pop(0))
                best = Entry(None, usual, usual, False)
            seconds, knobs = min(
                ((self._screen(x), x.knobs) for x in proposals),
                key=lambda pair: pair[0],
                default=(math.inf, None),
            )
            won = self._duel(best.config, knobs) if 1e6 * seconds < best.tuned_us else None
            best = won or best._replace(finished=True)
            yield best

    def _time_default(self, default: Proposal) -> float:
        for recipe in default.recipes:
            self._usual.add(recipe.identity)
            # One that does not fit steps down when it runs.
            if (used := self._compilers.result(recipe)) and recipe.kernel == self.key.kernel:
                self._usual_spills = max(self._usual_spills, used.spills)
        seconds, fault = self._measurer.ask(measuring.screen, self._path, self.key, None)
        if seconds == math.inf:
            raise FailedError(fault or "no config fits")
        return seconds

    def _screen(self, proposal: Proposal) -> float:
        assert proposal.knobs is not None
        try:
            seconds, fault = math.inf, None
            if all(map(self._is_lean, proposal.recipes)):
                seconds, fault = self._measurer.ask(
                    measuring.screen, self._path, self.key, proposal.knobs
                )
        except FailedError as error:
            seconds, fault = math.inf, str(error)
        if fault:
            self.faults.append(f"{spell(proposal.knobs)}: {fault}")
        self.counts["faulty" if fault else "timed" if seconds < math.inf else "pruned"] += 1
        return seconds

    def _is_lean(self, recipe: Recipe) -> bool:
        if recipe.kernel != self.key.kernel or recipe.identity in self._usual:
            return True
        used = self._compilers.result(recipe)
        return (
            used is not None and used.spills <= self._usual_spills + MOST_SPILLS[recipe.gpu.vendor]
        )

    def _duel(self, holder: Knobs | None, challenger: Knobs | None) -> Entry | None:
        """On new samples, since the quickest of many rough times is partly luck."""
        default, held, new = self._measurer.ask(
            measuring.duel, self._path, self.key, [None, holder, challenger], ROUNDS
        )
        if not (beats(new, held) and beats(new, default)):
            return None
        default_us, tuned_us = (1e6 * statistics.median(x) for x in (default, new))
        return Entry(challenger, default_us, tuned_us, False)


def beats(times: Sequence[float], others: Sequence[float]) -> bool:
    lost = (x > other * (1 - LEAST_GAIN) for x, other in zip(times, others, strict=True))
    return sum(lost) <= LOST_ROUNDS

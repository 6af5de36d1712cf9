"""What the process that holds the GPU is asked to do. A call is named by the file it is kept in."""

import functools
import math
import pickle
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from heedful._backends.vulkan import adapters
from heedful._runtime import gpu
from heedful._runtime.launcher import DoesNotFitError, watching
from heedful._runtime.memory import allocating_publicly
from heedful._runtime.tuning import lookup
from heedful._runtime.tuning.keys import Key
from heedful._runtime.tuning.space import Knobs
from heedful._spec.reference import error_and_limit
from heedful._tools.bench import timing, vulkan
from heedful._tools.search.calls import Call
from heedful._tools.search.compiling import Recipe, recipe_of
from heedful._tools.search.replays import REPLAYS, Arguments, Outputs, true_outputs

OPEN_CALLS = 4
MOST_COPIES = 16
MOST_UPLOADS = 2  # in a round on Vulkan, where each call uploads its tensors
FOLLOWERS = "summarise_mask", "merge_splits"
# A quarter of a benchmark's, so that the GPU works for the same share of the time.
ROUND_SECONDS, PAUSE_SECONDS = timing.ROUND_SECONDS / 4, timing.PAUSE_SECONDS / 4
# Of the default's results, in norm. Two right ways to quantize to int4 differ by a few percent.
GROSS_ERROR = 0.1


class Proposal(NamedTuple):
    knobs: Knobs | None  # None is the default
    recipes: list[Recipe]  # of the whole call


class Screening(NamedTuple):
    seconds: float = math.inf
    fault: str | None = None


def survey(path: Path) -> list[Key]:
    return list(_open(path).rehearse({})[0])


def propose(path: Path, key: Key, centre: Knobs | None, extra: list[Knobs]) -> list[Proposal]:
    """The centre's neighbours. Around the default: itself, and the other first candidates too."""
    subject = _open(path)
    choices, recipes = subject.rehearse({})
    space, default = choices[key]
    own = space.knobs_of(default)
    candidates = space.neighbours(centre or own)
    if centre is None:
        candidates = space.worth_trying([*extra, *space.first_candidates(), *candidates])
    # Vulkan's driver and the interpreter have nothing to compile ahead.
    proposals = [
        Proposal(x, recipes and subject.rehearse({key: x})[1]) for x in candidates if x != own
    ]
    return [Proposal(None, recipes), *proposals] if centre is None else proposals


def screen(path: Path, key: Key, knobs: Knobs | None) -> Screening:
    """Check a candidate, and if it is right, time it roughly."""
    subject = _open(path)
    try:
        if fault := subject.find_fault({} if knobs is None else {key: knobs}):
            return Screening(fault=fault)
    except DoesNotFitError:
        return Screening()
    timer = subject.timer(key, knobs)
    repetitions = max(1, int(ROUND_SECONDS / (first := timer(1))))
    return Screening(min(first, timer(repetitions), timer(repetitions)))


def duel(path: Path, key: Key, rivals: Sequence[Knobs | None], rounds: int) -> list[list[float]]:
    """The seconds that each takes in each round."""
    distinct = {str(x): x for x in rivals}  # at the first step the holder is the default
    timers = {name: _open(path).timer(key, x) for name, x in distinct.items()}
    samples = timing.race(timers, rounds, round_seconds=ROUND_SECONDS)
    return [samples[str(x)] for x in rivals]


class Subject:
    """One call, on scratch tensors."""

    def __init__(self, call: Call) -> None:
        self.call, self._replay = call, REPLAYS[call.operator]
        self._copies = [call.scratch()]

    def rehearse(self, candidates: dict[Key, Knobs]) -> tuple[lookup.Choices, list[Recipe]]:
        with lookup.trying(candidates) as choices, watching(run=False) as launches:
            self._replay(self._copies[0])
        return choices, [] if gpu.interpreting() else [recipe_of(*x) for x in launches]

    def find_fault(self, candidates: dict[Key, Knobs]) -> str | None:
        for found, (truth, usual) in zip(self._run(candidates), self._expected, strict=True):
            if found is not None:
                error, limit = error_and_limit(found, truth, usual)
                if not error <= limit:
                    return f"an error of {error:.1e} against a limit of {limit:.1e}"
        return None

    def timer(self, key: Key, knobs: Knobs | None) -> timing.Timer:
        """Of that kernel's launches alone, and of those that follow its tiles."""
        candidates = {} if knobs is None else {key: knobs}
        if self.call.vulkan:
            timer = vulkan.device_timer([functools.partial(self._run, candidates)])
            return lambda repetitions: timer(min(repetitions, MOST_UPLOADS))
        names = {key.kernel} if key.kernel.endswith("_rows") else {key.kernel, *FOLLOWERS}
        calls = self.launches(candidates, names)
        return timing.make_timer(calls, self.call.device, pause=PAUSE_SECONDS)

    def launches(self, candidates: dict[Key, Knobs], kernels: Container[str]) -> list[timing.Call]:
        """Each repeats the call's launches of these kernels, on its own copy of the tensors."""

        def on(arguments: Arguments) -> timing.Call:
            with lookup.trying(candidates), watching(run=True) as made:
                self._replay(arguments)
            timed = [
                functools.partial(x, *tensors) for x, tensors in made if x.kernel.name in kernels
            ]
            return lambda: [launch() for launch in timed]

        decodes = "hopper_decode" in kernels or "portable_decode" in kernels
        return [*map(on, self._past_l2() if decodes else self._copies[:1])]

    @functools.cached_property
    def _expected(self) -> list[tuple[Any, Any]]:
        """The true results with the default's, whose error sets the limit."""
        truth = true_outputs(self.call.operator, self._copies[0])
        pairs = list(zip(truth, self._run({}), strict=True))
        for true, usual in pairs:
            if true is not None and usual is not None:
                error = (usual - true).masked_fill(usual == true, 0).double().norm()
                # A gradient that is truly zero has only its rounding.
                size = true.nan_to_num(0, 0, 0).double().norm() + 1e-2 * true.numel() ** 0.5
                if not error <= GROSS_ERROR * size:
                    raise RuntimeError("the default config itself gives a wrong result")
        return pairs

    def _run(self, candidates: dict[Key, Knobs]) -> Outputs:
        if self.call.vulkan:
            vulkan.current_device().forget_results()
        with lookup.trying(candidates), allocating_publicly(), _Poison():
            return self._replay(self._copies[0])

    def _past_l2(self) -> list[Arguments]:
        """In a model, other layers have pushed a cache out of L2 before it is read again."""
        found, first = gpu.describe(self.call.device), self._copies[0]
        if found is not None and self.call.device.type == "cuda":
            wanted = min(
                -(-2 * found.l2_bytes // (first["k"].nbytes + first["v"].nbytes)), MOST_COPIES
            )
            self._copies += [self.call.scratch() for _ in range(len(self._copies), wanted)]
        return self._copies


class _Poison(TorchFunctionMode):
    """New memory may still hold the last candidate's right answer."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.new_empty, Tensor.new_empty_strided, torch.empty_like):
            result.fill_(math.nan if result.is_floating_point() else 0)
        return result


@functools.lru_cache(OPEN_CALLS)
def _load(path: Path) -> Subject:
    torch.manual_seed(0)
    return Subject(pickle.loads(path.read_bytes()))


def _open(path: Path) -> Subject:
    subject = _load(path)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if subject.call.tf32 else "ieee"
    if subject.call.device.type == "cuda":
        torch.cuda.set_device(subject.call.device)
    if subject.call.vulkan:
        index, adapters.chosen.storage = subject.call.vulkan
        adapters.chosen.adapter = adapters.all_adapters()[index]
    return subject

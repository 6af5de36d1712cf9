"""A Triton kernel's config: looked up, and stepped down from until one fits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from heedful._runtime.gpu import Gpu, gpu_of, has_triton
from heedful._runtime.launcher import DoesNotFitError
from heedful._runtime.shapes import is_symbol
from heedful._runtime.tuning import lookup
from heedful._runtime.tuning.keys import Key, source_digest
from heedful._runtime.tuning.space import C, Space, doublings
from heedful._spec.problem import Problem

T = TypeVar("T")

# Each kernel that has a config, with its module in `_backends`.
KERNELS = {
    "hopper_forward": "hopper.kernels.forward",
    "hopper_backward": "hopper.kernels.backward",
    "hopper_decode": "hopper.kernels.decode",
    "portable_forward": "triton.kernels.forward",
    "portable_backward": "triton.kernels.backward",
    "portable_decode": "triton.kernels.decode",
    "bias_gradient": "triton.kernels.bias_gradient",
    "write_rows": "triton.kernels.append",
    "rotate_rows": "triton.kernels.rotary",
    "summarise_mask": "common.kernels.summary",
    "prepare_rows": "common.kernels.by_row",
    "finish_rows": "common.kernels.by_row",
    "add_span_rows": "common.kernels.by_row",
}


@dataclass(frozen=True, kw_only=True)
class AmdKnobs:
    """Options of Triton's AMD compiler, at its own defaults."""

    waves_per_eu: int = 0
    matrix_instr_nonkdim: int = 0
    kpack: int = 1

    @property
    def amd_options(self) -> dict[str, int]:
        """Only those that were changed, since the other compilers refuse them."""
        return {x: getattr(self, x) for x, usual in _USUAL if getattr(self, x) != usual}


_USUAL = vars(AmdKnobs()).items()


def vendor_values(gpu: Gpu, has_products: bool) -> dict[str, tuple[int, ...]]:
    """The values of `warps`, and on AMD of its own knobs."""
    values = {"warps": doublings(1, 8 if has_products else 512 // gpu.wave)}
    if gpu.vendor == "amd":
        values["waves_per_eu"] = (0, 1, 2, 3, 4) if has_products else (0, 1, 2, 4, 8)
    if gpu.vendor == "amd" and has_products and gpu.wave == 64:
        values["matrix_instr_nonkdim"] = (0, 16, 32)
        if gpu.capability < (9, 5):  # gfx950 has dropped it
            values["kpack"] = (1, 2)
    return values


def plan_tuned(
    kernel: str, problem: Problem, space: Space[C], plan_with: Callable[[C], Callable[..., T]],
    describe: Callable[[], list[str] | None],
) -> Callable[..., T]:  # fmt: skip
    """`describe` gives the facts that the best config depends on, or None if it must not vary."""

    def make_key() -> Key | None:
        if problem.variant.mods is not None:  # another process could not compile the functions
            return None
        sizes = (problem.batch, problem.q_len, problem.k_len, *problem.tensors.q.shape)
        if any(map(is_symbol, (*sizes, *problem.variant))) or (facts := describe()) is None:
            return None
        return Key(kernel, gpu_of(problem).name, *_versions(kernel), ", ".join(facts))

    return _first_that_fits(plan_with, lookup.choose(kernel, space, make_key))


def is_current(key: Key) -> bool:
    """Whether it is for this Triton and this source."""
    return key.kernel in KERNELS and has_triton() and key[2:4] == _versions(key.kernel)


def _versions(kernel: str) -> tuple[str, str]:
    import triton

    return f"triton {triton.__version__}", source_digest(KERNELS[kernel])


def _first_that_fits(
    plan_with: Callable[[Any], Callable[..., T]], configs: list[Any]
) -> Callable[..., T]:
    """Only the compiler knows what fits in shared memory, so the first call may step down."""
    untried = [functools.partial(plan_with, config) for config in configs]
    current = untried.pop(0)()
    if not untried:
        return current

    def run(*call: Any) -> T:
        nonlocal current
        while untried:
            try:
                result = current(*call)
            except DoesNotFitError:
                current = untried.pop(0)()
            else:
                untried.clear()  # they hold the problem's tensors
                return result
        return current(*call)

    def refit(*sizes: Any) -> Any:
        """Other sizes take the config that fitted."""
        fit = None if untried else getattr(current, "refit", None)
        return fit and fit(*sizes)

    run.refit = refit  # type: ignore[attr-defined]
    return run

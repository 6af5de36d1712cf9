"""A Triton kernel's config: looked up, and stepped down from until one fits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from heedful._backends.gpu import Gpu, gpu_of, has_triton
from heedful._backends.launcher import DoesNotFitError
from heedful._backends.shapes import is_symbol
from heedful._core.problem import Problem
from heedful._tuning import lookup
from heedful._tuning.keys import Key, source_digest
from heedful._tuning.space import C, Space, doublings

T = TypeVar("T")

# Each kernel that has a config, with its module in `_kernels`.
KERNELS = {
    "hopper_forward": "hopper.forward",
    "hopper_backward": "hopper.backward",
    "hopper_decode": "hopper.decode",
    "portable_forward": "portable.forward",
    "portable_backward": "portable.backward",
    "portable_decode": "portable.decode",
    "bias_gradient": "portable.bias_gradient",
    "write_rows": "portable.append",
    "rotate_rows": "portable.rotary",
    "summarise_mask": "portable.summary",
    "prepare_rows": "portable.by_row",
    "finish_rows": "portable.by_row",
    "add_span_rows": "portable.by_row",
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

    return run

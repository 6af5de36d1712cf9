"""One launch of a backward kernel, as both kernel back ends see it.

`_backends.common.kernels.gradients` explains passes by rows and by keys.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heedful._backends.common.function_summary import mask_depends_on
from heedful._backends.common.resizing import Extent, extent_of
from heedful._backends.common.tiling import EXTRAS, Layout, strides_in
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Operand, Operands
from heedful._runtime.shapes import axis_strides, cdiv, power_of_two_from
from heedful._spec.gradients import Wanted
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem, output_layout

STATISTICS = Operand((torch.float32,), (3, 4), contiguous=True)
D_LSE = Operand((torch.float32,), (2, 3), contiguous=True, optional=True)
D_Q_SUMS = Operand((torch.float32,), (3, 4), alignment=16, contiguous=True, optional=True)
PASS_OPERANDS: Operands = {"terms": STATISTICS, "extras": EXTRAS}
# Sharing a group out costs a pass over partial sums. Long walks earn that back sooner, since
# their tiles otherwise drift apart and miss each other's rows in L2. Measured on an H100.
TILES_PER_PROCESSOR = 3
LONG_TILES_PER_PROCESSOR = 12
LONG_WALK = 4096
NOMINAL_TILE = 128


class Work(NamedTuple):
    """A backward call's tensors, beside those of the forward one."""

    seed: Tensor | None
    d_out: Tensor
    d_lse: Tensor | None
    terms: Tensor  # `_backends.common.kernels.statistics` has the format
    d_q: Tensor | None
    d_k: Tensor | None  # this and the next have a head for each head group
    d_v: Tensor | None
    d_q_sums: Tensor | None
    d_tables: Tensor | None = None  # sums, after an entry that a faulty sequence makes NaN


class Layouts(NamedTuple):
    q: Layout
    k: Layout
    v: Layout
    d_out: Layout
    d_q: Layout
    d_k: Layout  # as in `Work`
    d_v: Layout


class PassStrides(NamedTuple):
    """One entry for each of a pass's tensors, in the order of `Pass.layouts`."""

    held: Any
    held_v: Any
    walked: Any
    walked_v: Any
    d_held: Any
    d_held_v: Any


@dataclass(frozen=True)
class Pass:
    by_keys: bool
    sums: bool = True  # the held side's gradient: dQ or dK
    sums_v: bool = False
    adds_d_queries: bool = False

    @property
    def name(self) -> str:
        summed = {
            "dQ": self.adds_d_queries or not self.by_keys,
            "dK": self.by_keys and self.sums,
            "dV": self.sums_v,
        }
        return " ".join(name for name, wanted in summed.items() if wanted)

    def inputs(self, tensors: Tensors, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The two that are held, then the two that are walked."""
        q, k, v = tensors.q, tensors.k, tensors.v
        return (k, v, q, d_out) if self.by_keys else (q, d_out, k, v)

    def layouts(self, x: Layouts) -> tuple[Layout, ...]:
        """Of the inputs, then of the outputs."""
        if self.by_keys:
            return x.k, x.v, x.q, x.d_out, x.d_k, x.d_v
        return x.q, x.d_out, x.k, x.v, x.d_q, x.d_q

    def outputs(self, work: Work) -> tuple[Tensor | None, Tensor | None]:
        if not self.by_keys:
            return work.d_q, None
        return work.d_k if self.sums else None, work.d_v if self.sums_v else None


PassPlan = Callable[[Tensors, Work], None]
# A backward call's tensors have few layouts between them, and no symbols.
shared_strides_in = functools.lru_cache(16)(strides_in)


def width_of(problem: Problem) -> int:
    return power_of_two_from(max(problem.dim, problem.v_dim), 64)


def separate_passes(wanted: Wanted, width: int) -> list[Pass]:
    if width > 128:  # the registers hold only one of dK and dV
        by_keys = [Pass(True, False, True)] * wanted.v + [Pass(True)] * wanted.k
    else:
        by_keys = [Pass(True, wanted.k, wanted.v)] * (wanted.k or wanted.v)
    return by_keys + [Pass(False)] * (wanted.q or wanted.tables)


def group_heads_of(problem: Problem) -> int:
    return plan_head_groups(problem)(extent_of(problem))


def plan_head_groups(problem: Problem) -> Callable[[Extent], int]:
    """How many query heads a tile of keys serves: its whole group, if that leaves enough tiles."""
    group, mask = problem.heads // problem.kv_heads, problem.tensors.mask
    by_head = mask is not None and mask.dim() >= 3 and mask.shape[-3] > 1 and mask.stride(-3) > 0
    if group == 1 or by_head or mask_depends_on(problem, "h"):  # each head skips other blocks
        return lambda extent: 1
    divisors = [x for x in range(group, 1, -1) if group % x == 0]
    left, right = problem.variant.left, problem.variant.right
    is_narrow = left is not None and right is not None and left + right < LONG_WALK
    kv_heads, packed, processors = problem.kv_heads, problem.packed, gpu_of(problem).processors

    def group_heads(extent: Extent) -> int:
        keys = kv_heads * extent.k_tokens * (1 if packed else extent.batch)
        is_long = extent.q_len >= LONG_WALK and not is_narrow
        enough = (LONG_TILES_PER_PROCESSOR if is_long else TILES_PER_PROCESSOR) * processors
        most = cdiv(keys, NOMINAL_TILE) * group // enough
        for heads in divisors:
            if heads <= most:
                return heads
        return 1

    return group_heads


def gradient_layout(x: Tensor, heads: int) -> Layout:
    return output_layout(x, x.shape[-1], heads)


def is_ordinary(d_out: Tensor) -> bool:
    """The gradient of a sum, for one, is a single value expanded, which no kernel reads well."""
    vector = math.gcd(16 // d_out.itemsize, d_out.shape[-1])
    aligned = all(x % vector == 0 for x in axis_strides(d_out.shape, d_out.stride()))
    return aligned and d_out.stride(-1) == 1 and d_out.data_ptr() % 16 == 0


def contiguous_layout(shape: tuple[int, ...]) -> Layout:
    return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

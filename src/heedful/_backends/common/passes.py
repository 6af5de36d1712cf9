"""One launch of a backward kernel, as both kernel back ends see it.

`_backends.common.kernels.gradients` explains passes by rows and by keys.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._backends.common.tiling import EXTRAS
from heedful._runtime.gpu import gpu_of
from heedful._runtime.launcher import Operand, Operands
from heedful._runtime.shapes import cdiv, power_of_two_from
from heedful._spec.call import Tensors
from heedful._spec.gradients import Wanted
from heedful._spec.problem import Problem, output_layout

STATISTICS = Operand((torch.float32,), (3, 4), contiguous=True)
D_LSE = Operand((torch.float32,), (2, 3), contiguous=True, optional=True)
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
    d_k: Tensor | None  # this and the next have a head for each span
    d_v: Tensor | None
    d_q_sums: Tensor | None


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
        q, k, v = tensors[:3]
        return (k, v, q, d_out) if self.by_keys else (q, d_out, k, v)

    def outputs(self, work: Work) -> tuple[Tensor | None, Tensor | None]:
        if not self.by_keys:
            return work.d_q, None
        return work.d_k if self.sums else None, work.d_v if self.sums_v else None


PassPlan = Callable[[Tensors, Work], None]


def width_of(problem: Problem) -> int:
    return power_of_two_from(max(problem.dim, problem.v_dim), 64)


def separate_passes(wanted: Wanted, width: int) -> list[Pass]:
    if width > 128:  # the registers hold only one of dK and dV
        by_keys = [Pass(True, False, True)] * wanted.v + [Pass(True)] * wanted.k
    else:
        by_keys = [Pass(True, wanted.k, wanted.v)] * (wanted.k or wanted.v)
    return by_keys + [Pass(False)] * wanted.q


def span_of(problem: Problem) -> int:
    """How many query heads a tile of keys serves: its whole group, if that leaves enough tiles."""
    group, mask = problem.heads // problem.kv_heads, problem.tensors.mask
    if mask is not None and mask.dim() >= 3 and mask.shape[-3] > 1 and mask.stride(-3) > 0:
        return 1  # each head skips other blocks
    tiles = cdiv(problem.tensors.k.shape[:-1].numel(), NOMINAL_TILE) * group
    sides = problem.variant.left, problem.variant.right
    is_long = min(problem.q_len, sum(problem.q_len if x is None else x for x in sides)) >= LONG_WALK
    each = LONG_TILES_PER_PROCESSOR if is_long else TILES_PER_PROCESSOR
    enough = each * gpu_of(problem).processors
    return max(x for x in range(1, group + 1) if group % x == 0 and (x == 1 or tiles >= x * enough))


def gradient_layout(x: Tensor, heads: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return output_layout(x, x.shape[-1], heads)


def output_layouts(
    problem: Problem, by_keys: bool
) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    q, k, v = problem.tensors[:3]
    heads = problem.heads // span_of(problem) if by_keys else problem.heads
    return [gradient_layout(x, heads) for x in ((k, v) if by_keys else (q, q))]

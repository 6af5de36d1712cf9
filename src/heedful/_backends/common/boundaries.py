"""The launch that screens packed boundaries before a kernel follows them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from heedful._backends.common.layouts import launch_options, overlaps_launches
from heedful._backends.common.records import Side
from heedful._backends.common.resizing import Extent, Launches
from heedful._runtime.gpu import MAX_LENGTH
from heedful._runtime.launcher import Kernel, Operand
from heedful._runtime.shapes import smaller
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem

Screen = Callable[[Tensors], tuple[Tensor, Tensor]]


def plan_screen(problem: Problem, by_keys: bool, needs_longest: bool) -> Callable[[Extent], Screen]:
    """A screen's results are the held side's boundaries, then the walked side's.

    With `needs_longest`, a sequence that exceeds the stated maximum lengths is faulty too.
    """
    fixed = {"OVERLAPS": overlaps_launches(problem)}
    launches = Launches(_kernel(), problem.device, fixed, launch_options(problem, 4))

    def side(tokens: int, stated: int) -> Side:
        return Side(tokens, smaller(stated, MAX_LENGTH) if needs_longest else tokens)

    def fit(extent: Extent) -> Screen:
        rows, keys = side(extent.q_tokens, extent.q_len), side(extent.k_tokens, extent.k_len)
        held, walked = (keys, rows) if by_keys else (rows, keys)
        launch = launches.sized(1, (), batch_size=extent.batch, held_side=held, walked_side=walked)

        def run(tensors: Tensors) -> tuple[Tensor, Tensor]:
            held, walked = tensors.cu_seqlens_q, tensors.cu_seqlens_k
            assert held is not None and walked is not None
            if by_keys:
                held, walked = walked, held
            held, walked = held.contiguous(), walked.contiguous()
            safe_held = torch.empty_like(held, dtype=torch.int32)
            safe_walked = torch.empty_like(safe_held)
            launch(held, walked, safe_held, safe_walked)
            return safe_held, safe_walked

        return run

    return fit


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.common.kernels.boundaries import screen_boundaries

    given = Operand((torch.int32, torch.int64), (1,), contiguous=True)
    safe = Operand((torch.int32,), (1,), contiguous=True)
    return Kernel(
        screen_boundaries, {"held": given, "walked": given, "safe_held": safe, "safe_walked": safe}
    )

"""The launch that screens packed boundaries before a kernel follows them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from heedful._backends.common.layouts import launch_options, overlaps_launches
from heedful._runtime.gpu import MAX_LENGTH
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._runtime.shapes import smaller
from heedful._spec.call import Tensors
from heedful._spec.problem import Problem

Screen = Callable[[Tensors], tuple[Tensor, Tensor]]


def plan_screen(problem: Problem, by_keys: bool, needs_longest: bool) -> Screen:
    """Its results are the held side's boundaries, then the walked side's.

    With `needs_longest`, a sequence that exceeds the stated maximum lengths is faulty too.
    """
    sides = slice(None, None, -1 if by_keys else 1)
    tokens = tuple(x.shape[0] for x in problem.tensors[:2])
    stated = tuple(smaller(x, MAX_LENGTH) for x in (problem.q_len, problem.k_len))
    arguments = {
        "batch_size": problem.batch,
        "tokens": tokens[sides],
        "longest": (stated if needs_longest else tokens)[sides],
        "OVERLAPS": overlaps_launches(problem),
    }
    launch = Launch(_kernel(), problem.device, 1, arguments, launch_options(problem, 4))

    def run(tensors: Tensors) -> tuple[Tensor, Tensor]:
        held, walked = [tensors.cu_seqlens_q, tensors.cu_seqlens_k][sides]
        assert held is not None and walked is not None
        safe_held = held.new_empty(held.shape, dtype=torch.int32)
        safe_walked = torch.empty_like(safe_held)
        launch(held.contiguous(), walked.contiguous(), safe_held, safe_walked)
        return safe_held, safe_walked

    return run


@functools.cache
def _kernel() -> Kernel:
    from heedful._backends.common.kernels.boundaries import screen_boundaries

    given = Operand((torch.int32, torch.int64), (1,), contiguous=True)
    safe = Operand((torch.int32,), (1,), contiguous=True)
    return Kernel(
        screen_boundaries, {"held": given, "walked": given, "safe_held": safe, "safe_walked": safe}
    )

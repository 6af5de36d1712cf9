"""Which of the kernels serves a call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from heedful._backends import triton
from heedful._backends.base import BackwardPlan, Plan, TrainingPlan
from heedful._backends.common import split_k
from heedful._backends.hopper import backward, blocks, cached, decode, eight_bit, forward, latent
from heedful._backends.triton import as_cache, dense_copy
from heedful._spec.gradients import Request, Results
from heedful._spec.problem import Problem


class Route(NamedTuple):
    kernel: str
    planner: Callable[[Problem], Any]


def kernel_for(problem: Problem) -> str:
    return (_for_training if problem.trains else _for_inference)(problem).kernel


def plan(problem: Problem) -> Plan:
    return _for_inference(problem).planner(problem)  # type: ignore[no-any-return]


def plan_training(problem: Problem) -> TrainingPlan:
    return _for_training(problem).planner(problem)  # type: ignore[no-any-return]


def plan_backward(problem: Problem, results: Results, request: Request) -> BackwardPlan:
    if blocks.suits(problem):
        return blocks.plan_backward(problem, results, request)
    planner = triton.plan_backward if is_latent(problem) else backward.plan
    return planner(problem, results, request)


def _for_inference(problem: Problem) -> Route:
    if problem.variant.precision is not None:
        return Route("hopper_eight_bit", eight_bit.plan)
    if is_latent(problem):
        return Route("hopper_latent", _over_any_keys(problem, latent.plan))
    if blocks.suits(problem):
        return Route("hopper_blocks", blocks.plan)
    if is_invariant(problem):
        return Route("hopper_cached", _over_any_keys(problem, cached.plan))
    is_dense = not split_k.suits(problem) or forward.suits_cache(problem)
    if is_dense and (not problem.rare_options or takes_functions(problem)):
        return Route(forward.kernel_for(problem), forward.plan)
    is_read_in_place = cached.can_serve(problem) and cached.suits_tma(problem)
    if not (problem.rare_options or is_read_in_place) and forward.suits_copy(problem):
        return Route("hopper_forward", functools.partial(dense_copy.plan, plan_dense=forward.plan))
    if cached.suits(problem):
        return Route("hopper_cached", cached.plan)
    if (space := decode.space_for(problem)) is None:
        return Route("portable_decode", triton.plan)
    return Route("hopper_decode", lambda x: split_k.plan(x, space, decode.kernel()))


def _for_training(problem: Problem) -> Route:
    if is_latent(problem) and as_cache.suits(problem, training=True):
        return Route("hopper_latent", lambda x: as_cache.plan_training(x, latent.plan))
    if is_latent(problem):  # in an operator, whose tensors do not say that they need gradients
        return Route("portable_forward", triton.plan_training)
    if blocks.suits(problem):
        return Route("hopper_blocks", functools.partial(blocks.plan, training=True))
    if is_invariant(problem):
        return Route("hopper_cached", lambda x: as_cache.plan_training(x, cached.plan))
    return Route(forward.kernel_for(problem), functools.partial(forward.plan, training=True))


def _over_any_keys(problem: Problem, planner: as_cache.Planner) -> as_cache.Planner:
    return planner if problem.cache else lambda x: as_cache.plan(x, planner)


def is_latent(problem: Problem) -> bool:
    """Whether the latent kernel serves it. Its backward pass is the portable one."""
    is_cached = problem.cache is not None or as_cache.suits(problem, _differentiates(problem))
    return is_cached and as_cache.is_latent(problem) and latent.suits(problem)


def is_invariant(problem: Problem) -> bool:
    """One kernel must serve all such calls, with a cache or without."""
    return problem.variant.invariant and set(problem.rare_options) <= cached.OPTIONS


def takes_functions(problem: Problem) -> bool:
    return len(problem.rare_options) == 1 and _is_long(problem) and forward.suits_functions(problem)


def takes_wide_heads(problem: Problem) -> bool:
    is_plain = not (as_cache.is_latent(problem) or is_invariant(problem))
    return is_plain and _is_long(problem) and forward.suits_wide(problem)


def _is_long(problem: Problem) -> bool:
    return _differentiates(problem) or not split_k.suits(problem)


def _differentiates(problem: Problem) -> bool:
    return problem.trains or problem.request is not None

"""Plain calls that only split-K serves, as calls on a cache that lies in their keys."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from heedful._backends.base import Plan, Result, TrainingPlan
from heedful._backends.triton import decode
from heedful._runtime.shapes import surely
from heedful._spec.boundaries import screen
from heedful._spec.gradients import statistics_of
from heedful._spec.kv_source import Reading, Store, is_front_of
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import Problem, output_layout

Planner = Callable[[Problem], Plan]
WIDEST_PLAIN = 256  # up to which the other kernels are faster, though they read values twice


def is_latent(problem: Problem) -> bool:
    if problem.cache is not None:
        return problem.reading.latent
    is_wide = surely(problem.dim > WIDEST_PLAIN) and surely(2 * problem.v_dim >= problem.dim)
    # With no tail, only a gather gains by reading once.
    may_be_whole = problem.tensors.indices is not None
    return is_wide and is_front_of(problem.tensors.v, problem.tensors.k, may_be_whole)


def suits(problem: Problem, training: bool = False) -> bool:
    if problem.cache is not None or problem.variant.precision is not None:
        return False
    # The other kernels' backward passes need statistics that split-K does not leave.
    reads_once = is_latent(problem) and (problem.dim > decode.MAX_DIM or not training)
    return reads_once or problem.tensors.indices is not None or problem.variant.invariant


def plan(problem: Problem, plan_cached: Planner = decode.plan) -> Plan:
    variant, k, v_dim = problem.variant, problem.tensors.k, problem.v_dim
    slots = k.shape[0 if problem.packed else 2]
    reading = Reading(slots, problem.dim, v_dim, latent=is_latent(problem))
    tensors, store = in_one_layout(problem.tensors, variant)
    attend = plan_cached(
        replace(problem, tensors=_stored(tensors, reading), cache=(store, reading))
    )

    def run(given: Tensors) -> Result:
        tensors, store = in_one_layout(given, variant)
        out, lse = attend(_stored(tensors, reading), store)
        if given.cu_seqlens_q is None:
            return out, lse
        out, (shape, strides) = out[0].transpose(0, 1), output_layout(given.q, v_dim)
        if out.stride() != strides:
            out = out.new_empty_strided(shape, strides).copy_(out)
        return out, None if lse is None else lse[0]

    return run


def plan_training(problem: Problem, plan_cached: Planner = decode.plan) -> TrainingPlan:
    with_lse = replace(problem, variant=problem.variant._replace(return_lse=True))
    attend = plan(with_lse, plan_cached)

    def run(tensors: Tensors, seed: Tensor | None) -> tuple[Tensor, Tensor, None]:
        out, lse = attend(tensors)
        assert lse is not None
        return out, statistics_of(lse), None

    return run


def in_one_layout(tensors: Tensors, variant: Variant) -> tuple[Tensors, Store]:
    """Packed sequences become a packed step over one item. A faulty one has no keys."""
    if tensors.cu_seqlens_q is None:
        return tensors, Store()
    rows, keys, faulty = screen(tensors, variant)
    store = Store(
        lengths=torch.where(faulty, keys[:-1], keys[1:]),
        overflowed=faulty,
        items=torch.zeros_like(keys[1:]),
        starts=keys[:-1].clone(),
        counts=rows.diff(),
        token_starts=rows,
    )
    by_token = {name: getattr(tensors, name) for name in ("q", "k", "v", "indices")}
    as_item = {name: x.transpose(0, 1)[None] for name, x in by_token.items() if x is not None}
    return tensors._replace(cu_seqlens_q=None, cu_seqlens_k=None, **as_item), store


def _stored(tensors: Tensors, reading: Reading) -> Tensors:
    k, v = reading.split_latent(tensors.k) if reading.latent else (tensors.k, tensors.v)
    return tensors._replace(k=k, v=v)

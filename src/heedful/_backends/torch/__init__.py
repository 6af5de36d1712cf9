"""Back end `torch`: PyTorch's own operations, in blocks. It serves every call on every device."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from heedful._backends.base import AppendPlan, BackwardPlan, Plan, Result, StepPlan, TrainingPlan
from heedful._backends.torch import (
    append,
    backward,
    cached,
    chosen,
    cpu,
    eight_bit,
    formula,
    invariant,
    packed,
    packed_backward,
    steps,
    tiles,
)
from heedful._backends.torch.rules import make_rules
from heedful._runtime.shapes import is_traced
from heedful._spec.autocast import without_autocast
from heedful._spec.gradients import (
    Gradients,
    Request,
    Results,
    empty_gradient,
    sources,
    statistics_of,
)
from heedful._spec.kv_source import Addition, Reading, Store
from heedful._spec.masks import compact_mask
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import Problem, has_tokens_first, lse_shape, output_layout, wide_dtype
from heedful._spec.steps import screen_step


def why_not(problem: Problem) -> str | None:
    if problem.variant.precision is not None:
        return eight_bit.why_not(problem)
    if problem.variant.invariant and problem.device.type != "cpu":
        return "gives invariant bits only on the CPU"
    if problem.variant.invariant and (problem.needs_formula or is_traced(problem.tensors.q)):
        return "gives no invariant bits in a standalone program, or under forward-mode autograd"
    return None


def kernel_for(problem: Problem) -> str:
    return "PyTorch's operations"


def plan_append(problem: Problem, new: Addition) -> AppendPlan:
    return functools.partial(append.append, reading=problem.reading)


def plan_step(problem: Problem, row_count: int) -> StepPlan:
    tokens, longest = problem.tensors.q.shape[2], problem.q_len
    return functools.partial(screen_step, tokens=tokens, longest=longest, row_count=row_count)


def plan(problem: Problem) -> Plan:
    variant = problem.variant
    if variant.precision is not None and problem.cache is None:
        return functools.partial(attend_by_formula, variant=variant, attend=eight_bit.attend)
    if is_traced(problem.tensors.q) and problem.cache is None:
        return functools.partial(attend_by_formula, variant=variant, attend=formula.attend_at_once)
    if problem.cache is not None:
        general = functools.partial(_attend_cached, variant, problem.reading, problem.scale)
        return steps.quicken(problem, general)
    if variant.invariant and not problem.is_empty:
        return functools.partial(attend_by_formula, variant=variant, attend=invariant.attend)
    if problem.is_empty or problem.device.type != "cpu" or problem.tensors.indices is not None:
        return functools.partial(attend_by_formula, variant=variant)
    causal = cpu.whole_call_is_causal(problem)
    if causal is None:
        return functools.partial(_attend_by_block, variant=variant)
    scale = problem.scale
    _, strides = output_layout(problem.tensors.q, problem.v_dim)

    def attend_whole(tensors: Tensors) -> Result:
        (q, k, v), mask = tensors.qkv, tensors.mask
        if mask is not None:
            mask = compact_mask(mask)
            if cpu.prefers_blocks(mask, q, k.shape[2]):
                return _attend_by_block(tensors, variant)
            mask = cpu.as_bias(mask, q.dtype)
        out, lse = cpu.fused(q, k, v, scale, causal, mask)
        if (doubtful := cpu.doubtful_rows(lse)) is not None:
            with without_autocast(q):
                cpu.repair(q, k, v, make_rules(tensors, variant), 0, doubtful, out, lse)
        if out.stride() != strides:
            out = _allocate(tensors)[0].copy_(out)
        return out, lse.contiguous() if variant.return_lse else None

    return attend_whole


def plan_training(problem: Problem) -> TrainingPlan:
    variant = problem.variant._replace(return_lse=True)
    without_dropout = plan(replace(problem, variant=variant))

    def run(tensors: Tensors, seed: Tensor | None) -> tuple[Tensor, Tensor, None]:
        if seed is None:
            out, lse = without_dropout(tensors)
        else:
            out, lse = attend_by_formula(tensors, variant, seed, tiles.attend)
        assert lse is not None
        return out, statistics_of(lse), None

    return run


def plan_backward(problem: Problem, results: Results, request: Request) -> BackwardPlan:
    variant, scale, mask = problem.variant, problem.scale, problem.tensors.mask
    mask_shape = None if mask is None else torch.Size((1,) * (4 - mask.dim()) + mask.shape)
    is_plain = not problem.tensors.has_options and variant.dropout == 0
    is_short = problem.batch * problem.heads * problem.q_len * problem.k_len < tiles.FEWEST_SCORES
    is_plain = is_plain and (request.merged or is_short)
    wanted = request.wanted
    causal = None
    if is_plain and problem.device.type == "cpu" and not problem.is_empty:
        causal = cpu.whole_call_is_causal(problem) if wanted.q and wanted.k and wanted.v else None

    def differentiate(tensors: Tensors, results: Results) -> Gradients:
        if tensors.cu_seqlens_q is not None:
            return packed_backward.differentiate(tensors, variant, results, request, mask_shape)
        if causal is not None:
            fused = cpu.fused_gradients(*tensors.qkv, scale, causal, results, request.merged)
            if fused is not None:
                return fused
        rules = make_rules(tensors, variant, seed=results.seed)
        d_tables = backward.zero_table_sums(tensors.tables, request)
        return backward.differentiate(*tensors.qkv, rules, results, request, mask_shape, d_tables)

    def run(tensors: Tensors, results: Results) -> Gradients:
        with without_autocast(tensors.q):
            found = differentiate(tensors, results)
        return Gradients(*map(_like_source, found._fields, found, sources(tensors)))

    return run


def _like_source(name: str, gradient: Tensor | None, source: Tensor | None) -> Tensor | None:
    if gradient is None or source is None:
        return None
    if name in ("q", "k", "v"):
        _, strides = output_layout(source, source.shape[-1])
        is_ready = gradient.dtype == source.dtype and gradient.stride() == strides
        return gradient if is_ready else empty_gradient(source).copy_(gradient)
    return gradient.sum_to_size(source.shape).to(source.dtype)


def attend_by_formula(
    tensors: Tensors, variant: Variant, seed: Tensor | None = None,
    attend: formula.Attend = formula.attend_in_blocks,
) -> Result:  # fmt: skip
    """Differentiable and traceable."""
    attend = attend if tensors.indices is None else chosen.attend
    with without_autocast(tensors.q):
        if tensors.cu_seqlens_q is not None:
            out, lse = packed.attend_padded(tensors, variant, seed, attend)
        else:
            out, lse = attend(*tensors.qkv, make_rules(tensors, variant, seed=seed))
    out = _allocate(tensors)[0].copy_(out)
    return out, lse.contiguous() if variant.return_lse else None


def weights(tensors: Tensors, variant: Variant) -> Result:
    q, k = tensors.q, tensors.k
    with without_autocast(q):
        rules = make_rules(tensors, variant)
        if tensors.indices is None:
            result, lse = formula.weigh(q, k, rules, slice(0, rules.q_len), slice(0, rules.k_len))
        else:
            result, lse = chosen.weigh(q, k, rules)
    return result.to(q.dtype).contiguous(), lse if variant.return_lse else None


def merge(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    shares, lse = formula.softmax(torch.stack(lses), 0)
    shares = (shares.mT if outputs[0].dim() == 3 else shares)[..., None]
    # A part with no keys counts for nothing, whatever its output holds.
    merged = (torch.stack(outputs).masked_fill(shares == 0, 0) * shares).sum(0)
    return merged.to(outputs[0].dtype), lse


def _attend_by_block(tensors: Tensors, variant: Variant) -> Result:
    out, lse = _allocate(tensors)
    with without_autocast(tensors.q):
        for one, own_out, own_lse, item in packed.batches(tensors, variant, out, lse):
            cpu.attend(*one.qkv, make_rules(one, variant, first_item=item), own_out, own_lse)
    return out, lse if variant.return_lse else None


def _attend_cached(
    variant: Variant, reading: Reading, scale: float, tensors: Tensors, store: Store
) -> Result:
    out, lse = _allocate(tensors, reading.v_dim)
    with without_autocast(tensors.q):
        cached.attend(tensors, store, variant, reading, out, lse)
        if reading.keeps_parts:
            return out, cached.sums_of_parts(tensors, store, reading, scale).contiguous()
    return out, lse if variant.return_lse else None


def _allocate(tensors: Tensors, v_dim: int | None = None) -> tuple[Tensor, Tensor]:
    q = tensors.q
    shape, strides = output_layout(q, v_dim or tensors.v.shape[-1])
    if not is_traced(q):
        out = q.new_empty_strided(shape, strides)
    elif has_tokens_first(q):  # ExecuTorch's runtime allocates only contiguous tensors
        out = q.new_empty(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)
    else:
        out = q.new_empty(shape)
    return out, q.new_empty(lse_shape(q), dtype=wide_dtype(q.dtype))

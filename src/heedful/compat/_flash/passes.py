"""The two passes one at a time, as ring attention calls them, and the weights that dropout kept."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from heedful._backends.torch import formula, packed
from heedful._backends.torch.rules import make_rules
from heedful._dispatch.scope import forced
from heedful._ops import autograd, training_ops
from heedful._spec import dropout
from heedful._spec.autocast import without_autocast
from heedful._spec.boundaries import screen
from heedful._spec.gradients import Request, Results, Wanted, statistics_of
from heedful._spec.options import Tensors, Variant, pack, parse_variant, split_options, tensor
from heedful._spec.problem import check_device, check_dtype, check_shape, lse_shape, wide_dtype
from heedful.compat._flash.arguments import plain
from heedful.compat._flash.packing import Packing
from heedful.compat._layout import heads_first, tokens_first

KEY_BLOCK = 128  # of `dropped_weights`
Call = tuple[Tensors, Variant]
_QKV = Wanted(True, True, True)


def call_of(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], packing: Packing | None
) -> Call:
    """From tensors in flash-attn's layouts."""
    ours = tensor if packing else heads_first
    options = options | {"scale": plain("softmax_scale", options["scale"]), "return_lse": True}
    tensors, settings = split_options(ours("q", q), ours("k", k), ours("v", v), **options)
    if packing is not None:
        tensors, settings = pack(tensors, settings, *packing)
    return tensors, parse_variant(*settings)


def forward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The output, `lse` and the state that `backward` needs to drop the same weights."""
    tensors, variant = call
    seed = dropout.draw_seed(tensors.q.device) if variant.dropout > 0 else None
    out, lse = autograd.attend_part(tensors, variant, seed, forced.backend)
    return _theirs(out), lse, no_state(out) if seed is None else seed.long()


def no_state(like: Tensor) -> Tensor:
    return like.new_zeros(2, dtype=torch.int64)


def into(name: str, buffer: Tensor | None, result: Tensor) -> Tensor:
    """The result, in the caller's buffer if there is one."""
    if buffer is None:
        return result
    check_shape(name, tensor(name, buffer), [result.shape])
    check_dtype(name, buffer, (result.dtype,))
    return buffer.copy_(result)


@torch.no_grad()
def backward(
    call: Call, d_out: Tensor, out: Tensor, lse: Tensor, state: Tensor | None,
    targets: tuple[Tensor | None, ...], deterministic: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """dq, dk and dv, in the `targets` if given, and each row's product of `out` and `d_out`.

    `out` and `lse` may cover more keys than the call holds.
    """
    tensors, variant = call
    q, seed = tensors.q, None
    theirs = [x if x.dim() == 3 else x.transpose(1, 2) for x in tensors.qkv]
    out_shape = (*theirs[0].shape[:-1], tensors.v.shape[-1])
    given = [("dout", d_out, out_shape, q.dtype), ("out", out, out_shape, q.dtype)]
    given += [("softmax_lse", lse, lse_shape(q), wide_dtype(q.dtype))]
    for name, target, like in zip(("dq", "dk", "dv"), targets, theirs, strict=True):
        given += [] if target is None else [(name, target, like.shape, q.dtype)]
    if variant.dropout > 0:
        given += [("rng_state", tensor("rng_state", state), (2,), torch.int64)]
        seed = given[-1][1].int()
    for name, x, shape, dtype in given:
        check_shape(name, tensor(name, x), [shape])
        check_dtype(name, x, (dtype,))
        check_device(name, x, q.device)
    out, d_out = (x if x.dim() == 3 else x.transpose(1, 2) for x in (out, d_out))
    # flash-attn 2 marks a row with no key by plus infinity.
    statistics = statistics_of(lse.masked_fill(lse == torch.inf, -torch.inf))
    results = Results(seed, out, statistics, None, d_out, None)
    request = Request(_QKV, deterministic, merged=True)
    found = training_ops.backward(tensors, variant, results, request, forced.backend)
    gradients = []
    for target, d_x in zip(targets, found[:3], strict=True):
        assert d_x is not None
        gradients.append(_theirs(d_x) if target is None else target.copy_(_theirs(d_x)))
    products = (out.to(lse.dtype) * d_out).sum(-1)
    return *gradients, products.T if q.dim() == 3 else products


def attend_with_weights(call: Call, deterministic: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The output and `lse`, in autograd's graph, and `dropped_weights`."""
    seed = dropout.draw_seed(call[0].q.device)
    out, lse = _WithSeed.apply(*call[0].qkv, seed, call, forced.backend, deterministic)
    return _theirs(out), lse, dropped_weights(call, seed)


class _WithSeed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        q, k, v, seed, (tensors, variant), backend, deterministic = arguments
        out, statistics, remainder = training_ops.forward(tensors, variant, seed, backend)
        ctx.save_for_backward(q, k, v, seed, out, statistics, remainder)
        ctx.others = tensors[3:], variant, backend, deterministic
        return out, statistics[0].clone()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("return_attn_probs with dropout has no second derivatives")
        q, k, v, seed, out, statistics, remainder = ctx.saved_tensors
        others, variant, backend, deterministic = ctx.others
        results = Results(seed, out, statistics, remainder, d_out, d_lse)
        request = Request(_QKV, deterministic)
        found = training_ops.backward(Tensors(q, k, v, *others), variant, results, request, backend)
        return *found[:3], None, None, None, None


@torch.no_grad()
def dropped_weights(call: Call, seed: Tensor) -> Tensor:
    """flash-attn's `S_dmask`: `[batch, heads, rows, keys]`, both rounded up to whole blocks.

    Its kernels walk the blocks from the last, so a weight is the exponential of its score less the
    highest score from its block on. The weights that were dropped have a minus sign.
    """
    tensors, variant = call
    if tensors.cu_seqlens_q is None:
        rules = make_rules(tensors, variant, seed=seed)
    else:
        bounds = screen(tensors, variant)
        tensors, rules = packed.padded(tensors, variant, seed, slice(0, len(bounds.faulty)), bounds)
    q, keys, wide = tensors.q, slice(0, rules.k_len), wide_dtype(tensors.q.dtype)
    height, width = (-(-x // KEY_BLOCK) * KEY_BLOCK for x in (rules.q_len, rules.k_len))
    result, k = q.new_zeros(*q.shape[:2], height, width), tensors.k.to(wide)
    assert rules.hashes is not None
    for rows in formula.split_rows(slice(0, rules.q_len), formula.rows_per_block(q, rules)):
        with without_autocast(q):
            products = formula.grouped_product(q[:, :, rows].to(wide), k.mT)
        scores = rules.scores(products, rows, keys)
        blocks = functional.pad(scores, (0, width - rules.k_len), value=-torch.inf)
        blocks = blocks.unflatten(3, (width // KEY_BLOCK, KEY_BLOCK))
        highest = blocks.amax(4, keepdim=True).flip(3).cummax(3).values.flip(3)
        weights = (blocks - highest.masked_fill(highest == -torch.inf, 0)).exp().flatten(3)
        kept = dropout.keeps(rules.hashes[0][:, :, rows], rules.hashes[1], variant.dropout)
        result[:, :, rows, keys] = torch.where(kept, weights[..., keys], -weights[..., keys])
    return result


def _theirs(x: Tensor) -> Tensor:
    return x if x.dim() == 3 else tokens_first(x)

"""Attention written out plainly, to judge the back ends by. It shares no code with them.

In float64 it is the truth. In the inputs' own dtype it is "plain PyTorch", whose error sets the
tolerance.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

FEWEST_ROWS = 16  # of a product in float32


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dtype: torch.dtype = torch.float64,
    rows: Tensor | None = None,
    top_left: bool = False,
    mask: Tensor | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    prefix: int | Tensor | None = None,
    documents: Tensor | None = None,
    alibi: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    indices: Tensor | None = None,
    index_block: int = 1,
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    invariant: bool = False,
    multiply_qk: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, of every query row or of `rows`."""
    batch, heads, q_len, dim = q.shape
    k_len = k.shape[2]
    if rows is None:
        rows = torch.arange(q_len, device=q.device)
    p = rows[:, None] + (0 if top_left else k_len - q_len)
    j = torch.arange(k_len, device=q.device)
    k, v = (x.to(dtype).repeat_interleave(heads // x.shape[1], 1) for x in (k, v))

    scores = (multiply_qk or _multiply)(q[:, :, rows].to(dtype), k.mT)
    scores = scores * (dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    items, by_head = (torch.arange(n, device=q.device) for n in (batch, heads))
    places = items[:, None, None, None], by_head[:, None, None], p, j
    if score_mod is not None:
        scores = _apply(score_mod, scores, *places).to(dtype)
    if alibi is not None:
        scores = scores - (alibi.double()[..., None, None] * (p - j).abs()).to(dtype)

    visible = torch.ones(batch, 1, len(rows), k_len, dtype=torch.bool, device=q.device)
    left, right = window or (None, None)
    if left is not None:
        visible &= j >= p - left
    if right is not None:
        visible &= j <= p + right
    if causal:
        visible &= j <= p
    if prefix is not None:
        visible |= j < torch.as_tensor(prefix, device=q.device).reshape(-1, 1, 1, 1)
    if documents is not None and k_len > 0:
        visible &= (p >= 0) & (documents[:, None, p.clamp(min=0)] == documents[:, None, None])
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
        mask = mask if mask.shape[2] == 1 else mask[:, :, rows]
        if mask.dtype != torch.bool:
            bias = mask.to(dtype)
            if mask.dtype == torch.float64 != dtype:  # a finite entry stays finite
                bias = bias.where(mask.isinf(), bias.clamp(-(most := torch.finfo(dtype).max), most))
            scores, mask = scores + bias, mask != -math.inf
        visible = visible & mask
    if mask_mod is not None:
        visible = visible & _apply(mask_mod, *places)
    if indices is not None:  # a key that is named twice counts twice
        times = (indices[:, :, rows, :, None] == j // index_block).sum(3)
        times = times.repeat_interleave(heads // times.shape[1], 1)
        scores, visible = (
            scores + times.clamp(min=1).double().log().to(dtype),
            visible & (times > 0),
        )
    scores = scores.masked_fill(~visible, -math.inf)

    sink = scores.new_full((heads,), -math.inf) if sinks is None else sinks.to(dtype)
    scores = torch.cat([scores, sink[:, None, None].expand(batch, heads, len(rows), 1)], 3)
    empty = (scores == -math.inf).all(3, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(3).masked_fill(empty, 0)
    out = _multiply(weights[..., :-1], v)
    return out, scores.logsumexp(3).masked_fill(empty[..., 0], -math.inf)


def _apply(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """A user's function, to every score."""
    arguments = torch.broadcast_tensors(*arguments)
    return torch.as_tensor(function(*arguments)).expand(arguments[0].shape)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """As for any number of queries. For very few, BLAS sums in another order, with less error."""
    rows = a.shape[2]
    if a.dtype != torch.float32 or not 0 < rows < FEWEST_ROWS:
        return a @ b
    return (a.repeat(1, 1, math.ceil(FEWEST_ROWS / rows), 1) @ b)[:, :, :rows]


def error_and_limit(result: Tensor, truth: Tensor, plain: Tensor) -> tuple[float, float]:
    """The largest error, and its limit: twice plain PyTorch's, plus a rounding floor.

    The floor is one unit in the last place of the largest value in 16 bits, where the final
    rounding dominates, and eight in wider types, where the order of the sums does.
    """
    if truth.numel() == 0:
        return 0.0, 0.0
    same = (result == truth) | (result.isnan() & truth.isnan())
    error = (result - truth).abs().masked_fill(same, 0).nan_to_num(math.inf, math.inf).max()
    units = 1 if result.dtype.itemsize == 2 else 8
    floor = units * torch.finfo(result.dtype).eps * _finite(truth).abs().max()
    return error.item(), (2 * _finite(plain - truth).abs().max() + floor).item()


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)

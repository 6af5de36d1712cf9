"""The forward and backward passes round the ring."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from heedful._context_parallel.parts import Local, Merged, PartCall
from heedful._context_parallel.ring import Ring
from heedful._context_parallel.schedule import Schedule, Stop
from heedful._spec.dropout import draw_seed
from heedful._spec.errors import UnsupportedError
from heedful._spec.gradients import Gradients, Wanted
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import output_layout, wide_dtype


@dataclass(frozen=True)
class Route:
    ring: Ring
    schedule: Schedule
    variant: Variant
    backend: str | None

    def deal(self, *tensors: Tensor | None) -> list[Any]:
        return self.ring.move(tensors, self.schedule.given, self.schedule.working)

    def bring_back(self, *tensors: Tensor | None) -> list[Any]:
        return self.ring.move(tensors, self.schedule.working, self.schedule.given)

    def calls(self, stop: Stop, local: Local, k: Tensor, v: Tensor) -> list[PartCall]:
        place = self.ring.rank, stop.shift
        return [PartCall(x, local, k, v, self.variant, self.backend, place) for x in stop.parts]


def attend(tensors: Tensors, route: Route) -> tuple[Tensor, Tensor | None]:
    q, documents, alibi, sinks = tensors.q, tensors.documents, tensors.alibi, tensors.sinks
    wide = wide_dtype(q.dtype)
    out, lse = _RingAttention.apply(
        *tensors.qkv,
        None if alibi is None else alibi.to(wide).expand(q.shape[:2]),
        None if sinks is None else sinks.to(wide),
        None if documents is None else documents.long().expand(len(q), -1)[:, None],
        route,
    )
    return out, lse


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, alibi: Tensor | None, sinks: Tensor | None,
        documents: Tensor | None, route: Route,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        shape, strides = output_layout(q, v.shape[3])
        seed = draw_seed(q.device) if route.variant.dropout > 0 else None
        q, k, v, documents = route.deal(q, k, v, documents)
        local = Local(q, documents, alibi, sinks, seed)
        out, lse = _forward(route, local, k, v)
        ctx.route = route
        ctx.save_for_backward(k, v, out, lse, *local)
        out, own_lse = route.bring_back(out, lse if route.variant.return_lse else None)
        if out.stride() != strides:
            out = out.new_empty_strided(shape, strides).copy_(out)
        return out, own_lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "context_parallel_attention has no double backward: create_graph must be False"
            )
        # Under checkpointing this runs the forward pass again, so it precedes every transfer.
        k, v, out, lse, *local = ctx.saved_tensors
        route, needs = ctx.route, ctx.needs_input_grad
        wanted = Wanted(q=needs[0], k=needs[1], v=needs[2], alibi=needs[3], sinks=needs[4])
        merged = Merged(out, lse, *route.deal(d_out, d_lse))
        sums = _backward(route, Local(*local), k, v, merged, wanted)
        rounded = (None if x is None else x.to(k.dtype) for x in (sums.q, sums.k, sums.v))
        return *route.bring_back(*rounded), sums.alibi, sums.sinks, None, None


def _forward(route: Route, local: Local, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    q, wide = local.q, wide_dtype(k.dtype)
    out = q.new_empty_strided(*output_layout(q, v.shape[3]), dtype=wide).zero_()
    lse = q.new_full(q.shape[:3], -math.inf, dtype=wide)
    for stop, keys, values in route.ring.circulate(route.schedule, k, v):
        for call in route.calls(stop, local, keys, values):
            _merge_into(out[call.rows], lse[call.rows], *call.attend())
    return out.to(q.dtype), lse


def _merge_into(out: Tensor, lse: Tensor, part_out: Tensor, part_lse: Tensor) -> None:
    # The two shares add up to 1 even where scores are so large that `lse` rounds the sum away.
    lead = (part_lse - lse).masked_fill_(part_lse == -math.inf, -math.inf)[..., None]
    out.mul_((-lead).sigmoid()).addcmul_(part_out, lead.sigmoid())
    lse.copy_(torch.logaddexp(lse, part_lse))


def _backward(
    route: Route, local: Local, k: Tensor, v: Tensor, merged: Merged, wanted: Wanted
) -> Gradients:
    """In the wide dtype. The sums for k and v follow their keys, one stop behind, and then home."""
    ring, schedule = route.ring, route.schedule
    d_q = _zeros(local.q, wanted.q)
    d_alibi, d_sinks = _zeros(local.alibi, wanted.alibi), _zeros(local.sinks, wanted.sinks)
    next_shifts = iter([*(stop.shift for stop in schedule.stops[1:]), 0])
    earlier = None
    for stop, keys, values in ring.circulate(schedule, k, v):
        d_k, d_v = _zeros(keys, wanted.k), _zeros(values, wanted.v)
        sums = Gradients(d_q, d_k, d_v, None, d_alibi, d_sinks)
        for call in route.calls(stop, local, keys, values):
            places = (call.rows, call.keys, call.keys, None, call.rows[0], ..., None)
            found = call.differentiate(merged, wanted)
            for whole, place, x in zip(sums, places, found, strict=True):
                if whole is not None and x is not None:
                    whole[place].add_(x)
        travelling = [x for x in (d_k, d_v) if x is not None]
        if earlier is not None:
            for whole, x in zip(travelling, earlier.wait(), strict=True):
                whole.add_(x)
        earlier = ring.pass_on(travelling, schedule.working, stop.shift, next(next_shifts))
    assert earlier is not None
    home = earlier.wait()
    return sums._replace(k=home[0] if wanted.k else None, v=home[-1] if wanted.v else None)


def _zeros(x: Tensor | None, wanted: bool) -> Tensor | None:
    return x.new_zeros(x.shape, dtype=wide_dtype(x.dtype)) if x is not None and wanted else None

"""Attention over one sequence that is sharded across processes. See docs/training.md."""

from typing import Any, Unpack

import torch
from torch import Tensor

from heedful._api.functions import attention
from heedful._context_parallel import passes
from heedful._context_parallel.agreement import agree
from heedful._context_parallel.ring import Ring
from heedful._context_parallel.schedule import make_schedule
from heedful._dispatch.scope import forced
from heedful._spec.options import Options

__all__ = ["context_parallel_attention"]


def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "torch.distributed.ProcessGroup | None" = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """`attention` over a sequence of which rank `r` of the group holds the `r`-th contiguous slice.

    Each rank gets its slice of the output. The work is balanced inside, so do not reorder the
    tokens. Every rank must make the call, and then all or none the backward pass. There is no
    double backward.

    Args:
        q: `[batch, heads, tokens, dim]`, this rank's tokens. Slices may differ in length.
        k: The keys of the same tokens.
        v: Their values.
        group: The ranks that share the sequence. The default is all.
        return_lse: Also return the log-sum-exp of this rank's rows.
        options: Those of `attention` except `mask`, with positions counted in the whole sequence.
            `documents` is sliced like the tokens; the others are the same on every rank. The
            gradients of `alibi` and `sinks` are this rank's share, to be summed over the group.
    """
    # Transfers and a schedule that depends on the other ranks cannot be traced.
    run = torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run
    return run(q, k, v, group, return_lse, options)


def _run(q: Tensor, k: Tensor, v: Tensor, group: Any, return_lse: bool, options: Options) -> Any:
    ring = Ring(group)
    tensors, variant, outline = agree(ring, q, k, v, return_lse, options)
    if ring.size == 1:
        return attention(q, k, v, return_lse=return_lse, **options)  # type: ignore[call-overload]
    ring.connect(tensors.q.device)
    schedule = make_schedule(outline, ring.rank)
    route = passes.Route(ring, schedule, variant, forced.backend)
    out, lse = passes.attend(tensors, route)
    return out if lse is None else (out, lse)

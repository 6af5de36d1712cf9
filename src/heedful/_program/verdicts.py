"""Whether a call of PyTorch's attention is ours to serve, and in which precision."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from heedful._dispatch import checkpoints, patch
from heedful._dispatch.choice import choose
from heedful._dispatch.scope import forced
from heedful._spec import torch_private as private
from heedful._spec.errors import UnsupportedError
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import check_call, needs_gradients

NOT_ENABLED = "heedful is not enabled"
_PROBE_LENGTH = 256


def why_not_now(dropout: float) -> str | None:
    """Compiled code guards what this reads."""
    if not patch.holds():
        return NOT_ENABLED
    if dropout and not checkpoints.running.is_followed:
        return "it has dropout, and another library's checkpointing may run it twice"
    return None


def why_not_here(q: Tensor, v: Tensor) -> str | None:
    if private.is_transformed() and not private.is_forward_mode():
        return "it is under torch.func"
    cuda = torch.backends.cuda
    if not (
        cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
    ):
        return "the program allows none of PyTorch's fused kernels"
    if q.is_cpu or forced.backend is not None:
        return None
    if not q.is_cuda:
        return f"its tensors are on {q.device.type}"
    return _why_no_kernel(*_kind_of(q, v), None, None)


def precision_for(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float) -> str | None:
    """That of `enable`, if the call has such a form."""
    if (precision := patch.state.precision) is None:
        return None
    if dropout or needs_gradients((q, k, v, mask)):
        reason: str | None = "8-bit products have neither gradients nor dropout"
    else:
        reason = _why_no_kernel(*_kind_of(q, v), precision, forced.backend)
    if reason is None:
        return precision
    warnings.warn(
        f"heedful: some calls stay exact despite precision={precision!r}: {reason}", stacklevel=1
    )
    return None


def _kind_of(q: Tensor, v: Tensor) -> tuple[torch.device, torch.dtype, int, int, bool]:
    trains = q.requires_grad and torch.is_grad_enabled()
    return q.device, q.dtype, int(q.size(-1)), int(v.size(-1)), trains


@functools.cache
def _why_no_kernel(
    device: torch.device, dtype: torch.dtype, dim: int, v_dim: int, trains: bool,
    precision: str | None, backend: str | None,
) -> str | None:  # fmt: skip
    """On a GPU the back end `torch` is slower than PyTorch's attention, so it does not count."""
    try:
        with private.without_dispatch_modes():
            q, v = (
                torch.empty(
                    1, 1, _PROBE_LENGTH, x, dtype=dtype, device=device, requires_grad=trains
                )
                for x in (dim, v_dim)
            )
            problem = check_call(Tensors(q, q, v), Variant(precision=precision))
            chosen, reasons = choose(problem, backend)
    except (UnsupportedError, TypeError) as refusal:
        return str(refusal)
    if chosen == "torch" and device.type != "cpu" and backend is None:
        return f"back end triton {reasons['triton']}"
    return None

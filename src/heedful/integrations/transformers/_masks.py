"""The mask function: a pattern where transformers asks for a known one, and otherwise dense."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from heedful import _dispatch
from heedful._backends.growth import SHORT_QUERY
from heedful._core.call import Window
from heedful.integrations.transformers._models import masks_known_to
from heedful.integrations.transformers._pattern import Pattern, PatternMask


def make_mask(**request: Any) -> Tensor | None:
    """None means what it does for `sdpa`: causal from the top left, or no mask at all."""
    kind = masks_known_to(type(request.get("config")))
    if kind == "eager":
        return _as_ours(masking_utils.eager_mask(**request))
    if kind == "flash" and request["q_length"] > 1:
        request["allow_is_causal_skip"] = False
    transformed = torch._C._are_functorch_transforms_active()
    window = (
        None if transformed or is_tracing(request.get("attention_mask")) else _window_of(request)
    )
    if window is None or (pattern := _pattern(window, request)) is None:
        return _as_ours(masking_utils.sdpa_mask(**request))
    if _goes_without_saying(pattern, request):
        return None
    sizes = request["batch_size"], 1, request["q_length"], request["kv_length"]
    return PatternMask(pattern, sizes, torch.empty(1, device=request.get("device", "cpu")))


def is_ours(mask: Tensor | None) -> bool:
    """As opposed to a mask that the caller made."""
    return mask is None or isinstance(mask, PatternMask) or getattr(mask, "_made_by_heedful", False)


def _as_ours(mask: Any) -> Tensor | None:
    if mask is not None:
        mask._made_by_heedful = True
    return mask  # type: ignore[no-any-return]


def is_served_on_host(device: torch.device) -> bool:
    """There lengths are free to read, and rows of unequal lengths would be served one by one."""
    return device.type == "cpu" and _dispatch.forced.backend != "triton"


def _window_of(request: dict[str, Any]) -> Window | None:
    """None if the rule is no plain window: packing and images exist only inside its closure."""
    known: list[tuple[Callable[..., Any], Window]] = [
        (masking_utils.causal_mask_function, (None, 0)),
        (masking_utils.bidirectional_mask_function, (None, None)),
    ]
    if isinstance(size := request.get("local_size"), int) and size > 0:
        known += [
            (masking_utils.sliding_window_causal_mask_function(size), (size - 1, 0)),
            (masking_utils.sliding_window_bidirectional_mask_function(size), (size, size)),
        ]
    rule = request.get("mask_function", masking_utils.causal_mask_function)
    return next((window for function, window in known if _is_same(function, rule)), None)


def _is_same(known: Any, found: Any) -> bool:
    """Whether two closures have the same code and the same contents."""
    if type(known) is not type(found):
        return False
    if isinstance(known, tuple):
        return len(known) == len(found) and all(map(_is_same, known, found))
    if not callable(known):
        return bool(known == found)
    cells = (tuple(cell.cell_contents for cell in x.__closure__ or ()) for x in (known, found))
    return known.__code__ is found.__code__ and _is_same(*cells)


def _pattern(window: Window, request: dict[str, Any]) -> Pattern | None:
    batch, q_len, k_len = request["batch_size"], request["q_length"], request["kv_length"]
    device, first = torch.device(request.get("device", "cpu")), request.get("kv_offset", 0)
    live = k_len if window[1] is None else int(request.get("q_offset", 0) + q_len - first)
    kept = request.get("attention_mask")
    if live != k_len and not (window[1] == 0 and q_len <= live < k_len):
        return None
    if kept is not None and (kept.dim() != 2 or len(kept) != batch or kept.dtype != torch.bool):
        return None

    starts = None
    if kept is not None:
        if first or kept.shape[1] != live:
            kept = pad(kept, (-first, first + live - kept.shape[1]))
        if kept.all():  # this waits for the device, as `sdpa`'s masks do
            kept = None
        else:
            decodes = q_len <= SHORT_QUERY and window[1] == 0 and not is_served_on_host(device)
            starts = _left_padding(kept) if decodes else None
            kept = pad(kept, (0, k_len - live))
    if window[1] == 0 and window[0] is not None and window[0] >= k_len - 1:
        window = None, 0
    # Every step of decoding from a fixed cache must look alike, or it would be compiled again.
    is_step = q_len == 1 and window[1] == 0 and not request.get("allow_is_causal_skip", True)
    lengths = None
    if live < k_len or is_step:
        lengths = torch.full((batch,), live, dtype=torch.int32, device=device)
    was_empty = 1 < q_len == live < k_len
    return Pattern(None if window == (None, None) else window, kept, starts, lengths, was_empty)


def _left_padding(kept: Tensor) -> Tensor | None:
    """Of each row, or None if some row has padding elsewhere too."""
    return (~kept).sum(1) if (kept[:, 1:] >= kept[:, :-1]).all() else None


def _goes_without_saying(pattern: Pattern, request: dict[str, Any]) -> bool:
    if pattern.kept is not None:
        return False
    if pattern.window is None:
        return bool(request.get("allow_is_bidirectional_skip", False))
    q_len = request["q_length"]
    aligned = pattern.was_empty or (pattern.lengths is None and q_len in (1, request["kv_length"]))
    return aligned and pattern.window == (None, 0) and request.get("allow_is_causal_skip", True)

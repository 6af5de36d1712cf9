"""The mask function: a pattern where transformers asks for a known one, and otherwise dense."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from heedful._backends.common.growth import SHORT_QUERY
from heedful._dispatch.scope import forced
from heedful._spec import torch_private as private
from heedful._spec.options import Window
from heedful.integrations.transformers._current import current
from heedful.integrations.transformers._documents import Documents
from heedful.integrations.transformers._models import masks_known_to
from heedful.integrations.transformers._pattern import Pattern, PatternMask


def make_mask(**request: Any) -> Tensor | None:
    """None means what it does for `sdpa`: causal from the top left, or no mask at all."""
    kind = masks_known_to(type(request.get("config")))
    documents, chunk = _take_documents(request), None
    # Gemma 4 drops queries before the layers that share keys, which only a mask can then place.
    is_needed = kind == "flash" or getattr(request.get("config"), "num_kv_shared_layers", 0)
    if documents is not None or (is_needed and request["q_length"] > 1):
        request["allow_is_causal_skip"] = False
    if documents is not None:
        request["allow_is_bidirectional_skip"] = False
        if (chunk := _chunk_of(request)) is not None:  # it would count from the start of the row
            request["mask_function"] = masking_utils.causal_mask_function
    if kind == "eager":
        return _dense_within(masking_utils.eager_mask(**request), documents, chunk, request)
    transformed = private.is_transformed()
    window = (
        None if transformed or is_tracing(request.get("attention_mask")) else _window_of(request)
    )
    pattern = None if window is None else _pattern(window, request)
    if pattern is not None and documents is not None:
        pattern = _pattern_within(pattern, documents, chunk, request)
    if pattern is None:
        return _dense_within(masking_utils.sdpa_mask(**request), documents, chunk, request)
    if _goes_without_saying(pattern, request):
        return None
    sizes = request["batch_size"], 1, request["q_length"], request["kv_length"]
    return PatternMask(pattern, sizes, torch.empty(1, device=request.get("device", "cpu")))


def _take_documents(request: dict[str, Any]) -> Documents | None:
    """Takes those of the running pass, unless the mask is for another tower."""
    this = current().forward
    if this is None or this.documents is None or type(request.get("config")).__name__ != this.text:
        return None
    if this.documents.of_new.shape != (request["batch_size"], request["q_length"]):
        return None
    this.is_masked = True
    if this.is_unpadded:
        request["attention_mask"] = None  # looking for padding would wait for the device
    return this.documents


def _chunk_of(request: dict[str, Any]) -> int | None:
    size: int | None = getattr(request["config"], "attention_chunk_size", None)
    return size if request.get("local_size") == size and not request.get("use_vmap") else None


def _sides(
    documents: Documents, chunk: int | None, request: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The document of each query, and of each key."""
    device = documents.of_new.device
    queries = torch.arange(request["q_length"], device=device) + documents.past
    keys = torch.arange(request["kv_length"], device=device) + request.get("kv_offset", 0)
    target = request.get("device", "cpu")
    return documents.at(queries, chunk).to(target), documents.at(keys, chunk).to(target)


def _dense_within(
    mask: Any, documents: Documents | None, chunk: int | None, request: dict[str, Any]
) -> Tensor | None:
    if documents is not None:
        of_queries, of_keys = _sides(documents, chunk, request)
        apart = of_queries[:, None, :, None] != of_keys[:, None, None]
        hidden = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        mask = mask.masked_fill(apart, hidden)
    return mask  # type: ignore[no-any-return]


def _pattern_within(
    pattern: Pattern, documents: Documents, chunk: int | None, request: dict[str, Any]
) -> Pattern | None:
    of_queries, of_keys = _sides(documents, chunk, request)
    if request["q_length"] == 1:  # to one query, earlier documents are so much left padding
        kept, starts = of_keys == of_queries, None
        only_left = pattern.kept is None or pattern.starts is not None
        if only_left and not is_served_on_host(kept.device):
            starts = (kept.cumsum(1) == 0).sum(1)
            starts = starts if pattern.starts is None else starts.maximum(pattern.starts)
        if pattern.kept is not None:
            kept = kept & pattern.kept
        return pattern._replace(kept=kept, starts=starts)
    is_whole = pattern.lengths is None and request["q_length"] == request["kv_length"]
    return pattern._replace(documents=of_queries) if is_whole or pattern.was_empty else None


def is_served_on_host(device: torch.device) -> bool:
    """There lengths are free to read, and rows of unequal lengths would be served one by one."""
    return device.type == "cpu" and forced.backend != "triton"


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

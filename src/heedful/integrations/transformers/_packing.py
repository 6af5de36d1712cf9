"""From the arguments of a forward pass to its documents, or to the reason why it is refused."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from heedful._ops.library import is_watched
from heedful.integrations.transformers._boundaries import check_boundaries
from heedful.integrations.transformers._documents import (
    Documents,
    marks_of,
    restarts_in,
    rows_of,
    split,
)
from heedful.integrations.transformers._history import history_of, remember
from heedful.integrations.transformers._traits import CROSS_ATTENTION, Traits

_UNCOUNTED = "the position_ids in its cache do not count each document's tokens from 0"
_UNTOLD = "its cache holds several, and no position_ids say which one goes on"


class Packing(NamedTuple):
    documents: Documents | None = None
    is_packed: bool | Tensor = False  # [batch] where only the device knows
    faulty: Tensor | None = None  # [batch]: what the host would have refused, had it known
    supplied: dict[str, Tensor] | None = None  # arguments that the caller left out


def refusal(model: PreTrainedModel, reason: str) -> ValueError:
    return ValueError(
        f"heedful cannot keep packed documents apart in {type(model).__name__}: {reason}. "
        "Give each document a row of its own"
    )


def cache_in(arguments: dict[str, Any]) -> Any:
    cache = arguments.get("cache", arguments.get("past_key_values"))
    return cache if isinstance(cache, Cache) else None


def tokens_in(arguments: dict[str, Any]) -> Tensor | None:
    for name in ("inputs_embeds", "input_ids"):
        if isinstance(x := arguments.get(name), Tensor) and x.dim() >= 2:
            return x if x.shape[0] and x.shape[1] else None
    return None


def is_given(mask: Any) -> bool:
    """Whether it says who sees whom, and not only what is padding. It then has the last word."""
    return mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2)


def names_documents(arguments: dict[str, Any]) -> bool:
    return arguments.get("position_ids") is not None or arguments.get("cu_seq_lens_q") is not None


def check_untold(model: PreTrainedModel, cache: Any, may_wait: bool = False) -> Tensor | None:
    """For a pass without positions. Where only the device can tell, it returns whether it fails."""
    traced = _is_traced()
    past = _past_of(cache, traced)
    packed = history_of(cache, past, traced).packed
    if isinstance(past, Tensor):
        return past > 0 if packed else None
    if isinstance(packed, Tensor) and not may_wait:
        return packed
    if packed:
        raise refusal(model, _UNTOLD)
    if not traced and past == 0:
        remember(cache, traced)
    return None


def packing_of(
    model: PreTrainedModel, traits: Traits, arguments: dict[str, Any], tokens: Tensor
) -> Packing:
    mask, boundaries = arguments.get("attention_mask"), arguments.get("cu_seq_lens_q")
    positions, are_counts = _positions_in(arguments, tokens)
    if is_given(mask) or (positions is None and boundaries is None):
        return Packing()
    (batch, length), cache, traced = tokens.shape[:2], cache_in(arguments), _is_traced()
    past = _past_of(cache, traced)
    if isinstance(past, Tensor):
        past = past.to(tokens.device, copy=True)  # the layers will advance it
    rows, history = rows_of(tokens, past, mask), history_of(cache, past, traced)

    faulty, supplied = None, {}
    restarts = torch.zeros_like(rows.real) if positions is None else restarts_in(positions, rows)
    if boundaries is not None:
        faulty = _check_boundaries(arguments, batch * length, past, tokens.device)
        restarts = restarts | marks_of(boundaries.to(tokens.device), batch, length)
    counts_back = (
        are_counts and history.uncounted is not True and (history.unseen or history.packed)
    )
    documents, ranks = split(
        rows, restarts, rows.before if positions is None else positions, counts_back
    )
    obstacle = _obstacle(traits, arguments, past, length)
    if arguments.get("position_ids") is None and traits.first_position is not None and not obstacle:
        positions = supplied["position_ids"] = ranks + traits.first_position

    # Without a mask or a cache, transformers looks for documents too, and builds a dense mask.
    ones = {"attention_mask": rows.real} if mask is None and cache is None and not obstacle else {}
    if boundaries is not None:
        supplied |= ones

    is_packed = ((ranks != rows.before) & rows.real).any(1)
    uncounted = history.uncounted | (
        ((ranks != positions) & rows.real).any() if positions is not None and are_counts else True
    )
    holds_several = is_packed | history.packed
    is_lost = holds_several & (history.uncounted | (not are_counts)) & (past > 0)

    if traced or not _is_worth_reading(traits, tokens, mask, cache, boundaries):
        if obstacle and boundaries is not None and len(boundaries) > batch + 1:
            raise refusal(model, obstacle)
        remember(cache, traced, holds_several.any(), uncounted)
        if obstacle or history.uncounted is not False or not are_counts:
            refused = is_packed | is_lost if obstacle else is_lost
            faulty = refused if faulty is None else refused | faulty
        return Packing(None if obstacle else documents, is_packed, faulty, supplied)

    packed, lost, several, uneven = _read(is_packed, is_lost, holds_several, uncounted)
    if lost or (packed and obstacle):
        raise refusal(model, obstacle or _UNCOUNTED)
    remember(cache, traced, several, uneven)
    if packed and not uneven:
        supplied |= ones
    return Packing(documents if packed else None, packed, faulty, supplied)


def _past_of(cache: Any, traced: bool) -> int | Tensor:
    past = 0 if cache is None else cache.get_seq_length()
    return past if traced else int(past)  # making a mask for a static cache waits for this too


def _positions_in(arguments: dict[str, Any], tokens: Tensor) -> tuple[Tensor | None, bool]:
    """As `[batch, tokens]`, and whether they can be counts of tokens."""
    positions, (batch, length) = arguments.get("position_ids"), tokens.shape[:2]
    if not isinstance(positions, Tensor) or not 1 <= positions.dim() <= 3:
        return None, True
    are_counts = True
    if positions.dim() == 3:  # time, height and width; a fourth row in front is that of the text
        are_counts = len(positions) in (1, 4)
        positions = positions[0] if are_counts else positions.amax(0)
    if positions.shape[-1] != length or (positions.dim() == 2 and len(positions) not in (1, batch)):
        return None, True
    if positions.is_floating_point():
        positions = positions.ceil()  # a fraction is no return to 0
    return positions.to(tokens.device, torch.long).expand(batch, length), are_counts


def _check_boundaries(
    arguments: dict[str, Any], tokens: int, past: int | Tensor, device: torch.device
) -> Tensor | None:
    faulty = check_boundaries(arguments, tokens)
    if isinstance(past, Tensor):
        return past > 0 if faulty is None else faulty.to(device) | (past > 0)
    if past:
        raise ValueError(
            f"cu_seq_lens_q: expected an empty cache, found {past} tokens; "
            "position_ids alone say how a cache goes on"
        )
    return None if faulty is None else faulty.to(device)


def _obstacle(
    traits: Traits, arguments: dict[str, Any], past: int | Tensor, length: int
) -> str | None:
    if arguments.get("encoder_hidden_states") is not None:
        return CROSS_ATTENTION
    if (
        traits.longest is not None
        and length + (0 if torch.is_tensor(past) else past) > traits.longest
    ):
        return f"beyond {traits.longest:,} tokens it scales queries by their place in the row"
    return traits.obstacle


def _is_traced() -> bool:
    return is_watched() or (
        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


def _is_worth_reading(
    traits: Traits, tokens: Tensor, mask: Tensor | None, cache: Any, boundaries: Tensor | None
) -> bool:
    """One wait for the device spares every layer the documents that most calls do not have."""
    if not (tokens.is_cpu or tokens.is_cuda):
        return False
    if tokens.is_cpu or mask is not None or getattr(cache, "is_compileable", False):
        return True  # it costs nothing, or making the mask waits anyway
    return boundaries is None and tokens.shape[1] > 1 and traits.is_causal


def _read(*facts: Any) -> list[bool]:
    """In one transfer."""
    held = [x.any() if isinstance(x, Tensor) else facts[0].new_full((), x) for x in facts]
    return torch.stack(held).tolist()

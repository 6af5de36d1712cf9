"""The indices that `KVCache.keep` takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from heedful._backends.torch.keep import are_sound
from heedful._spec.cache_problem import check_index
from heedful._spec.host import is_free_to_read

Kept = Sequence[Sequence[int]] | Tensor


def parse_kept(indices: Kept, starts: Tensor, lengths: Tensor) -> tuple[Tensor, list[int]]:
    """The indices on the cache's device, and how many of each row's the host knows to be real."""
    kept, batch = indices if isinstance(indices, Tensor) else _padded(indices), len(lengths)
    check_index("indices", kept, (batch, *(kept.shape[-1:] or (1,))), kept)
    kept = torch.nn.functional.pad(kept, (0, 1), value=-1)  # so that it has a column
    counts = [0] * batch
    if is_free_to_read(kept):
        _check(indices, kept, starts, lengths)
        counts = (kept >= 0).sum(1).tolist()
    return kept.to(lengths.device, non_blocking=True), counts


def _padded(indices: Sequence[Sequence[int]]) -> Tensor:
    if not isinstance(indices, Sequence) or not all(isinstance(x, Sequence) for x in indices):
        raise TypeError(f"indices: expected a tensor or a list for each row, found {indices!r}")
    width = max(map(len, indices), default=0) + 1
    return torch.tensor([[*x, *[-1] * (width - len(x))] for x in indices], device="cpu")


def _check(given: Kept, kept: Tensor, starts: Tensor, lengths: Tensor) -> None:
    if not lengths.is_cpu:  # they cannot be read, so any will do
        starts = kept.new_zeros(len(kept))
        lengths = starts + torch.iinfo(torch.int32).max
    for row in (starts > lengths).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"start: expected at most row {row}'s length, {lengths[row]}, found {starts[row]}"
        )
    for row in (~are_sound(starts, kept, lengths)).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"indices: expected rising places among the tokens that row {row} holds from `start` "
            f"on, and then -1, found {list(map(int, given[row]))}"
        )

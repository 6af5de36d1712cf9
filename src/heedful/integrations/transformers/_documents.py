"""The rule for packed documents, in tensor operations that never wait for the device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Documents(NamedTuple):
    """Each is named by the place of its first token in the row, cached tokens included."""

    past: int | Tensor  # the number of cached tokens
    resumed: Tensor  # [batch, 1]: the document that the cache ends in
    of_new: Tensor  # [batch, new tokens]

    def at(self, places: Tensor, chunk: int | None = None) -> Tensor:
        """`[batch, places]`. With `chunk`, so many tokens of a document count as one of its own."""
        new = self.of_new[:, (places - self.past).clamp(0, self.of_new.shape[1] - 1)]
        cached = torch.where(places < self.resumed, -1, self.resumed)
        firsts = torch.where(places < self.past, cached, new)
        return firsts if chunk is None else places - (places - firsts) % chunk


class Rows(NamedTuple):
    """The tokens of a forward pass."""

    past: int | Tensor
    places: Tensor  # [new tokens]: in the row
    real: Tensor  # [batch, new tokens]: False for padding
    before: Tensor  # [batch, new tokens]: how many real tokens precede each
    counts: Tensor | None  # [batch, all tokens]: the real ones up to each, if there is a mask


def rows_of(tokens: Tensor, past: int | Tensor, mask: Tensor | None) -> Rows:
    batch, length = tokens.shape[:2]
    places = torch.arange(length, device=tokens.device) + past
    if mask is None:
        real = torch.ones(batch, length, dtype=torch.bool, device=tokens.device)
        return Rows(past, places, real, places.expand(batch, -1), None)
    # As in transformers, whatever lies beyond a mask is padding.
    mask = pad(mask.to(tokens.device, torch.bool).expand(batch, -1), (0, 1))
    counts, within = mask.cumsum(1), places.clamp(max=mask.shape[1] - 1)
    real = mask[:, within]
    return Rows(past, places, real, counts[:, within] - real.long(), counts)


def restarts_in(positions: Tensor, rows: Rows) -> Tensor:
    """Where a position is 0, or falls back to the row's first: RoBERTa counts from 2."""
    restarts = positions == 0
    if positions.shape[1] > 1:
        opening = (positions * (rows.real & (rows.before == 0))).sum(1, keepdim=True)
        latest = torch.where(rows.real, rows.places - rows.past, 0).cummax(1).values
        previous = positions.gather(1, latest).roll(1, 1)
        restarts = restarts | ((positions == opening) & (positions <= previous))
    return restarts


def marks_of(boundaries: Tensor, batch: int, length: int) -> Tensor:
    """The tokens that `cu_seq_lens_q` names. It counts through the rows of a batch."""
    marks = torch.zeros(batch * length + 1, dtype=torch.bool, device=boundaries.device)
    return marks.index_fill(0, boundaries.long().clamp(0, batch * length), True)[:-1].view(
        batch, length
    )


def split(
    rows: Rows, restarts: Tensor, positions: Tensor, counts_back: bool | Tensor
) -> tuple[Documents, Tensor]:
    """The documents, and each new token's rank in its own.

    A cache keeps no positions. With `counts_back`, that of the first real new token tells how many
    cached tokens its document has, which stays true when a cache is reordered or cropped.
    """
    cached = rows.before[:, :1]
    leading = rows.real & (rows.before == cached)
    skipped = ((rows.before - positions) * leading).sum(1, keepdim=True)
    skipped = skipped.clamp(min=0).minimum(cached) * counts_back
    resumed = skipped if rows.counts is None else (rows.counts <= skipped).sum(1, keepdim=True)
    begins = restarts & rows.real
    of_new = torch.where(begins, rows.places, resumed).cummax(1).values
    ranks = rows.before - torch.where(begins, rows.before, skipped).cummax(1).values
    return Documents(rows.past, resumed, of_new), ranks

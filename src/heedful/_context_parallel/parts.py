"""One part of the schedule as an ordinary call, forward and backward."""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from heedful._context_parallel.schedule import Part
from heedful._ops.attention_ops import ATTENTION
from heedful._ops.autograd import attend_part, differentiate_part
from heedful._spec.gradients import Gradients, Wanted
from heedful._spec.options import Tensors, Variant


class Local(NamedTuple):
    """What stays on a rank while the keys go round."""

    q: Tensor
    documents: Tensor | None  # [batch, 1, tokens]
    alibi: Tensor | None  # [batch, heads]
    sinks: Tensor | None
    seed: Tensor | None


class Merged(NamedTuple):
    """The results over all keys, and their gradients."""

    out: Tensor
    lse: Tensor
    d_out: Tensor
    d_lse: Tensor | None


class PartCall:
    """Off the diagonal, a back end would measure ALiBi's distances from the wrong place.

    There each distance is the row's to the nearest key, plus that key's to the key in question.
    The second term is an additive mask of one row, and the first only shifts the row's `lse`.
    """

    def __init__(
        self, part: Part, local: Local, k: Tensor, v: Tensor, variant: Variant,
        backend: str | None, place: tuple[int, int],
    ) -> None:  # fmt: skip
        """`place` is the rank and the stop's shift."""
        self.rows = part.items, slice(None), part.rows
        self.keys = part.items, slice(None), part.keys
        self._backend = backend
        self._variant = variant._replace(
            left=part.left, right=part.right, shared_prefix=part.prefix, return_lse=True
        )
        self._seed = None
        if local.seed is not None:
            # Ranks are often seeded alike, and no two parts may drop the same pattern.
            self._seed = local.seed ^ random.Random(str((place, part))).getrandbits(31)

        tensors = Tensors(local.q[self.rows], k[self.keys], v[self.keys])
        slopes = None if local.alibi is None else local.alibi[part.items]
        self._row_bias = None
        if part.is_diagonal:
            documents = None if local.documents is None else local.documents[self.rows][:, 0]
            tensors = tensors._replace(documents=documents, alibi=slopes, sinks=local.sinks)
        elif slopes is not None:
            self._row_distances, self._key_distances = _distances_to_nearest_key(part, k.device)
            self._row_bias = -slopes[..., None] * self._row_distances
            tensors = tensors._replace(mask=-slopes[..., None, None] * self._key_distances)
        self._tensors = tensors

    def attend(self) -> tuple[Tensor, Tensor]:
        if self._variant.precision is None:
            out, lse = attend_part(self._tensors, self._variant, self._seed, self._backend)
        else:  # it has no pass for training
            out, lse = ATTENTION(*self._tensors, *self._variant, self._backend)
        return out, lse if self._row_bias is None else lse + self._row_bias

    def differentiate(self, merged: Merged, wanted: Wanted) -> Gradients:
        out, lse, d_out = (x[self.rows] for x in (merged.out, merged.lse, merged.d_out))
        d_lse = None if merged.d_lse is None else merged.d_lse[self.rows].contiguous()
        tensors = self._tensors
        wanted = wanted._replace(
            mask=wanted.alibi and tensors.mask is not None,
            alibi=wanted.alibi and tensors.alibi is not None,
            sinks=wanted.sinks and tensors.sinks is not None,
        )
        if not any(wanted):
            return Gradients()
        shifted = lse.contiguous() if self._row_bias is None else lse - self._row_bias
        found = differentiate_part(
            tensors, self._variant, self._seed, self._backend, out, shifted, d_out, d_lse, wanted
        )
        if found.mask is None:
            return found
        by_key = found.mask[:, :, 0] * self._key_distances
        by_row = self._row_bias_gradient(Merged(out, lse, d_out, d_lse)) * self._row_distances
        return found._replace(mask=None, alibi=-by_key.sum(2) - by_row.sum(2))

    def _row_bias_gradient(self, merged: Merged) -> Tensor:
        """Raising a row's scores in this part pulls its output towards the part's own."""
        out, lse = self.attend()
        pull = ((out.to(lse.dtype) - merged.out) * merged.d_out).sum(3)
        return (lse - merged.lse).exp() * (pull if merged.d_lse is None else pull + merged.d_lse)


def _distances_to_nearest_key(part: Part, device: torch.device) -> tuple[Tensor, Tensor]:
    rows, keys = (torch.arange(size, device=device) for size in part.size)
    nearest = len(keys) - 1 if part.offset > 0 else 0
    return (rows + (part.offset - nearest)).abs(), (keys - nearest).abs()

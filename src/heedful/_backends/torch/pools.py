"""A decoding step over a pool of pages on the CPU, with no copy of a key or a value.

Every page is multiplied with its owner's queries where it lies, so this suits a pool that is
mostly live. Only the scores are gathered into rows.
"""

import math

import torch
from torch import Tensor

LEAST_LIVE_SHARE = 0.6  # of the pages from the first live one to the last


def attend(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: list[int], scale: float
) -> tuple[Tensor, Tensor] | None:
    """The output and the scores. None unless the pages are sound, unshared, close and finite."""
    (_, heads, page_size, dim), batch = k.shape, len(lengths)
    counts = [-(-length // page_size) for length in lengths]
    table = table[:, : max(counts)]
    live = [page for row, count in zip(table.tolist(), counts, strict=True) for page in row[:count]]
    first, stop = min(live), max(live) + 1
    if first < 0 or stop > k.shape[0] or len(live) < LEAST_LIVE_SHARE * (stop - first):
        return None
    if len(set(live)) < len(live):
        return None
    # Each page's place in the table. A dead one takes the first, and its results go unused.
    width, places = max(counts), [0] * (stop - first)
    in_table = (item * width + n for item, count in enumerate(counts) for n in range(count))
    for page, place in zip(live, in_table, strict=True):
        places[page - first] = place
    place_of = torch.tensor(places, device=q.device)
    pages = (table - first).clamp_(0, stop - first - 1).flatten()
    k, v = (x[first:stop].flatten(0, 1) for x in (k, v))

    queries = q.reshape(batch, heads, -1, dim).index_select(0, place_of // width).flatten(0, 1)
    by_page = torch.bmm(queries, k.mT).view(stop - first, heads, -1, page_size)
    by_item = by_page.index_select(0, pages).view(batch, width, heads, -1, page_size)
    scores = by_item.permute(0, 2, 3, 1, 4).reshape(batch, heads, -1, width * page_size).mul_(scale)
    for item, length in enumerate(lengths):
        if length < width * page_size:
            scores[item, ..., length:] = -math.inf
    weights = scores.softmax(3).unflatten(3, (width, page_size)).permute(0, 3, 1, 2, 4)
    shares = weights.flatten(0, 1).index_select(0, place_of).flatten(0, 1)
    sums = torch.bmm(shares, v).view(stop - first, -1).index_select(0, pages).view(batch, width, -1)
    for item, count in enumerate(counts):
        if count < width:
            sums[item, count:] = 0
    out = sums.sum(1).view(*q.shape[:3], -1)
    return (out, scores.view(*q.shape[:3], -1)) if math.isfinite(out.sum()) else None

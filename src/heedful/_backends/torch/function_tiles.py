"""A mask function on the CPU, which runs only on the tiles that bounds on it leave undecided."""

import functools

import torch
from torch import Tensor

from heedful._backends.torch.mods import Functions

SIDE = 64
FEWEST_SCORES = 2**17  # of a call; below, the bounds cost more than they save
KEYS_WORTH_ASKING = 512  # fewer undecided keys than this count as seen


class FunctionTiles:
    """For `q_len` rows at positions from `first` on. Methods take `[1, rows]` of those."""

    def __init__(self, functions: Functions, first: int, q_len: int, k_len: int) -> None:
        self._functions, self._first, self._lengths = functions, first, (q_len, k_len)
        self._latest: tuple[Tensor, Tensor, tuple[Tensor, Tensor | None]] | None = None

    def of_items(self, items: slice) -> "FunctionTiles":
        return FunctionTiles(self._functions.of_items(items), self._first, *self._lengths)

    @functools.cached_property
    def _bounds(self) -> list[Tensor]:
        """Whether each tile may have a visible key, and whether it has nothing else."""
        rows, keys = (torch.arange(0, n, SIDE, device="cpu") for n in self._lengths)
        last_rows, last_keys = (
            (x + SIDE).clamp(max=n) - 1 for x, n in zip((rows, keys), self._lengths, strict=True)
        )
        positions = rows[None] + self._first, last_rows[None] + self._first
        found = torch.broadcast_tensors(*self._functions.bound(positions, (keys, last_keys)))
        return [x.expand(-1, -1, len(rows), len(keys)) for x in found]

    def _around(self, positions: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The bounds for each key in these rows' tiles, and the tile of each row among those."""
        tiles, by_row = ((positions[0] - self._first) // SIDE).unique(return_inverse=True)
        may, must = (x.index_select(2, tiles).index_select(3, keys // SIDE) for x in self._bounds)
        return may, must, by_row

    def seen_keys(self, positions: Tensor, keys: Tensor) -> Tensor:
        """Those of the keys that these rows may see."""
        may, must = (x.flatten(0, 2).any(0) for x in self._around(positions, keys)[:2])
        undecided = (may & ~must).nonzero()[:, 0]
        if len(undecided) >= KEYS_WORTH_ASKING:
            kept, _ = self._functions.ask_mask(positions, keys[undecided])
            may[undecided] = kept.view(torch.uint8).amax((0, 1, 2)) != 0  # quicker than `any`
        return keys[may]

    def ask_mask(self, positions: Tensor, keys: Tensor) -> tuple[Tensor, Tensor | None]:
        """As `Functions.ask_mask`. A block's bias and its visible keys both ask, in turn."""
        latest = self._latest
        if latest is None or not (latest[0].equal(positions) and latest[1].equal(keys)):
            latest = self._latest = positions, keys, self._ask(positions, keys)
        return latest[2]

    def _ask(self, positions: Tensor, keys: Tensor) -> tuple[Tensor, Tensor | None]:
        may, must, by_row = self._around(positions, keys)
        undecided = (may & ~must).flatten(0, 2).any(0).nonzero()[:, 0]
        kept = must.index_select(2, by_row)
        if len(undecided) > 0:
            own, sound = self._functions.ask_mask(positions, keys[undecided])
            if sound is not None and not sound.all():
                return self._functions.ask_mask(positions, keys)
            kept.index_copy_(3, undecided, own.expand(*kept.shape[:3], len(undecided)))
        return kept, None

"""One call of attention: its inputs, what it means, and how much work it is."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sizes:
    batch: int
    heads: int
    kv_heads: int
    length: int
    dim: int

    @property
    def shape(self) -> str:
        return f"{self.batch}, {self.heads}/{self.kv_heads}, {self.length}, {self.dim}"


@dataclass(frozen=True)
class Case(Sizes):
    causal: bool = False
    window: int | None = None  # keys, the query's own included
    prefix: int | None = None
    documents: tuple[int, ...] | None = None  # their lengths
    alibi: bool = False
    softcap: float | None = None
    as_mask: bool = False  # given to the drop-in as a dense boolean mask
    mod: str | None = None  # its name in a config
    decoding: bool = False  # one query, in the middle of the keys
    backward: bool = False
    dynamic: bool = False  # this and the next are how FlexAttention is compiled
    max_autotune: bool = False

    @property
    def q_len(self) -> int:
        return 1 if self.decoding else self.length

    @property
    def first_position(self) -> int:
        return self.length // 2 if self.decoding else 0

    @property
    def live_length(self) -> int:
        """The keys up to the last that any query sees."""
        if not (self.decoding and self.causal):
            return self.length
        return min(max(self.first_position + 1, self.prefix or 0), self.length)

    @property
    def variant(self) -> str:
        names = (
            self.mod,
            self.window and f"window {self.window}",
            self.prefix and f"prefix {self.prefix}",
            self.documents and "documents",
            self.alibi and "ALiBi",
            self.softcap and f"softcap {self.softcap:g}",
            self.causal and "causal",
        )
        return next((name for name in names if name), "none") + " as a mask" * self.as_mask

    @property
    def has_bias(self) -> bool:
        return self.mod in ("rel", "head_bias")

    @property
    def is_plain(self) -> bool:
        """Whether `is_causal` can say all of it."""
        changed = self.window or self.prefix or self.documents or self.alibi or self.softcap
        return not (changed or self.has_bias or self.as_mask or (self.decoding and self.causal))

    def reduced(self) -> "Case":
        """A version that two CPU cores finish in a fraction of a second."""
        kv_heads = max(self.kv_heads // 8, 1)
        small = replace(
            self,
            batch=max(self.batch // 8, 1),
            heads=kv_heads * (self.heads // self.kv_heads),
            kv_heads=kv_heads,
        )
        if self.length <= 4096:
            return small
        return replace(
            small,
            length=self.length // 2,
            window=self.window and self.window // 2,
            prefix=self.prefix and self.prefix // 2,
            documents=self.documents and tuple(length // 2 for length in self.documents),
        )

    def as_run(self) -> "Case":
        """`document_mask` deals a batch's tokens out at random to the documents of one sequence."""
        if self.mod != "document_mask":
            return self
        chance, tokens = random.Random(0), self.batch * self.length
        dealt = Counter(chance.randint(0, self.batch - 1) for _ in range(tokens - self.batch))
        lengths = tuple(1 + dealt[document] for document in range(self.batch))
        return replace(self, batch=1, length=tokens, documents=lengths)

    def inputs(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        def randn(heads: int, length: int) -> Tensor:
            # PyTorch's benchmark stores tokens before heads.
            shape = (self.batch, *((length, heads) if self.mod else (heads, length)), self.dim)
            x = torch.randn(shape, device=device, dtype=dtype)
            return (x.transpose(1, 2) if self.mod else x).requires_grad_(self.backward)

        q = randn(self.heads, self.q_len)
        return q, randn(self.kv_heads, self.length), randn(self.kv_heads, self.length)

    def live(self, x: Tensor) -> Tensor:
        return x if self.live_length == self.length else x[:, :, : self.live_length]

    def options(self, device: torch.device) -> dict[str, Any]:
        """The keywords of `attention`, given the live keys."""
        options: dict[str, Any] = {
            "causal": self.causal,
            "prefix": self.prefix,
            "softcap": self.softcap,
        }
        if self.window:
            options["window"] = (self.window - 1, 0)
        if self.documents:
            options["documents"] = self._document_ids(device)[None]
        if self.alibi:
            options["alibi"] = self.slopes(device)
        if self.has_bias:
            options["mask"] = self.bias(device)
        return options

    def slopes(self, device: torch.device) -> Tensor:
        return torch.exp2(-8 * torch.arange(1, self.heads + 1, device=device) / self.heads)

    def bias(self, device: torch.device) -> Tensor:
        """`rel` adds row - key, and the row's term changes no softmax."""
        if self.mod == "rel":
            return -torch.arange(self.length, device=device).float().view(1, 1, 1, -1)
        return 2 * torch.arange(self.heads, device=device).float().view(1, -1, 1, 1)

    def keeper(self, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
        """Whether a row sees a key, as a function of the two."""
        ids = self._document_ids(device) if self.documents else None
        first = self.first_position

        def keeps(row: Tensor, key: Tensor) -> Tensor:
            row = row + first
            kept = key <= (row if self.causal else row + self.length)
            if self.window:
                kept = kept & (row - key < self.window)
            if self.prefix:
                kept = kept | (key < self.prefix)
            return kept if ids is None else kept & (ids[row] == ids[key])

        return keeps

    def dense_mask(self, device: torch.device) -> Tensor:
        tokens = torch.arange(self.length, device=device)
        return self.keeper(device)(tokens[: self.q_len, None], tokens)

    def flops(self, device: torch.device) -> int:
        """Of the visible scores only. A backward pass counts as 2.5 forward ones."""
        factor = 10 if self.backward else 4
        return factor * self.batch * self.heads * self.dim * self._count_visible(device)

    def bytes(self, device: torch.device, itemsize: int) -> int:
        """Of the queries, the outputs and the visible keys and values, and of their gradients."""
        keys = self._count_visible(device) if self.decoding else self.length
        rows = 2 * (self.heads * self.q_len + self.kv_heads * keys) * (2 if self.backward else 1)
        return self.batch * rows * self.dim * itemsize

    def _count_visible(self, device: torch.device) -> int:
        keeps, tokens = self.keeper(device), torch.arange(self.length, device=device)
        blocks = torch.split(tokens[: self.q_len, None], max(2**24 // self.length, 1))
        return int(sum(keeps(rows, tokens).count_nonzero() for rows in blocks))

    def _document_ids(self, device: torch.device) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.documents, device=device))

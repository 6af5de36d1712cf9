"""The built-in cases, and their inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from heedful._bench.decode import FBGEMM, DecodeCase


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    kv_heads: int
    length: int
    dim: int
    causal: bool = False
    window: int | None = None  # keys, the query's own included
    prefix: int | None = None
    documents: tuple[int, ...] | None = None  # their lengths
    alibi: bool = False
    softcap: float | None = None
    as_mask: bool = False  # given to the drop-in as a dense boolean mask

    @property
    def shape(self) -> str:
        return f"{self.batch}, {self.heads}/{self.kv_heads}, {self.length}, {self.dim}"

    @property
    def variant(self) -> str:
        names = (
            self.window and f"window {self.window}",
            self.prefix and f"prefix {self.prefix}",
            self.documents and "documents",
            self.alibi and "ALiBi",
            self.softcap and f"softcap {self.softcap:g}",
            self.causal and "causal",
        )
        return next((name for name in names if name), "none")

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

    def inputs(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (
            torch.randn(self.batch, heads, self.length, self.dim, device=device, dtype=dtype)
            for heads in (self.heads, self.kv_heads, self.kv_heads)
        )
        return q, k, v

    def options(self, device: torch.device) -> dict[str, Any]:
        """The keywords of `attention`."""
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
        return options

    def slopes(self, device: torch.device) -> Tensor:
        return torch.exp2(-8 * torch.arange(1, self.heads + 1, device=device) / self.heads)

    def keeper(self, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
        """Whether a row sees a key, as a function of the two."""
        ids = self._document_ids(device) if self.documents else None

        def keeps(row: Tensor, key: Tensor) -> Tensor:
            kept = key <= (row if self.causal else row + self.length)
            if self.window:
                kept = kept & (row - key < self.window)
            if self.prefix:
                kept = kept | (key < self.prefix)
            return kept if ids is None else kept & (ids[row] == ids[key])

        return keeps

    def dense_mask(self, device: torch.device) -> Tensor:
        tokens = torch.arange(self.length, device=device)
        return self.keeper(device)(tokens[:, None], tokens)

    def flops(self, device: torch.device) -> int:
        """Of the visible scores only."""
        visible = int(self.dense_mask(device).count_nonzero())
        return 4 * self.batch * self.heads * self.dim * visible

    def _document_ids(self, device: torch.device) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.documents, device=device))


_PREFILL = [
    Case(2, 16, 16, 8192, 128),
    Case(2, 16, 16, 8192, 128, causal=True),
    Case(8, 16, 16, 2048, 128, causal=True),
    Case(16, 16, 16, 1024, 128),
    Case(2, 32, 32, 6144, 64),
    Case(2, 32, 32, 8192, 64, causal=True),
    Case(2, 8, 8, 8192, 256, causal=True),
    Case(1, 32, 8, 8192, 128, causal=True),  # Llama, Voxtral
    Case(1, 32, 8, 512, 128, causal=True),
    Case(1, 24, 24, 4608, 128),  # diffusion
    Case(1, 12, 12, 1500, 64),  # whisper-small
    Case(1, 20, 20, 1500, 64),  # whisper-large-v3-turbo
    Case(16, 20, 20, 1500, 64),
]
_CAUSAL = Case(2, 32, 8, 8192, 128, causal=True)
_MASKS = [
    _CAUSAL,
    replace(_CAUSAL, window=1024),
    replace(_CAUSAL, documents=(300, 2100, 700, 1500, 90, 1902, 1000, 600)),
    replace(_CAUSAL, prefix=512),
]
_DECODE = [
    DecodeCase(1, 32, 8, 4096, 128),
    DecodeCase(1, 32, 8, 32768, 128),
    DecodeCase(16, 32, 8, 4096, 128),
    DecodeCase(64, 32, 8, 8192, 128),
    DecodeCase(32, 8, 1, 8192, 128),
    DecodeCase(128, 8, 1, 8192, 128),
    DecodeCase(512, 8, 1, 8192, 128),
    DecodeCase(1, 20, 20, 1500, 64),  # Whisper's cross-attention
]
_PARTLY_FULL = [
    DecodeCase(1, 32, 8, 256, 128, capacity=32768),
    DecodeCase(16, 32, 8, 256, 128, capacity=32768),
    DecodeCase(64, 32, 8, 512, 128, first_length=32768, page_size=16),
]


@dataclass(frozen=True)
class Section:
    """One table."""

    title: str
    cases: Sequence[Case] | Sequence[DecodeCase]
    gpu_peers: tuple[str, ...]
    cpu_peers: tuple[str, ...] = ("sdpa",)


def _against_plain(title: str, cases: list[DecodeCase]) -> Section:
    return Section(f"decode, {title}, against our plain case", cases, ("plain",), ("plain",))


SUITES = {
    "prefill": [Section("prefill", _PREFILL, ("cudnn", "flash"))],
    "variants": [
        Section(
            "variants, given as options",
            [*_MASKS, replace(_CAUSAL, alibi=True), replace(_CAUSAL, softcap=50.0)],
            ("flex",),
        ),
        Section(
            "variants, given as dense boolean masks",
            [replace(case, as_mask=True) for case in _MASKS],
            ("sdpa",),
        ),
    ],
    "decode": [
        Section("decode", _DECODE, ("cudnn", "flash")),
        *(
            Section(
                f"decode, {quant}, against unquantized keys",
                [replace(case, quant=quant) for case in cases],
                ("cudnn",),
            )
            for quant, cases in [
                *((quant, _DECODE) for quant in ("fp8", "int8", "int4")),
                (FBGEMM, _DECODE[4:7]),
            ]
        ),
        _against_plain("paged", [replace(case, page_size=16) for case in _DECODE]),
        _against_plain("speculative", [replace(case, tokens=4) for case in _DECODE]),
        _against_plain("partly full", _PARTLY_FULL),
    ],
}

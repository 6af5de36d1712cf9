"""A call of SDPA as a common model makes it, given to the drop-in and to its peers."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

from heedful._api.functions import explain
from heedful._api.sdpa import scaled_dot_product_attention
from heedful._spec.reference import reference
from heedful._tools.bench.contenders import SDPA_BACKENDS, Call, within
from heedful._tools.bench.workloads import Trial, Workload, no_such_call, sample_of, tokens_first

Mask = Literal["padding", "additive padding", "additive causal", "shared bias", "bias"]
LONGEST_PADDED_TEXT = 4096  # a longer sequence is an image with a short text after it
REDUCED_FLOPS = 1e9
REDUCED_LENGTH = 1024


@dataclass(frozen=True)
class EverydayCase(Workload):
    name: str = ""  # of the model, or of the kind that it was drawn from
    queries: int | None = None  # if they are not as many as the keys
    v_dim: int | None = None
    causal: bool = False
    mask: Mask | None = None
    dropout: float = 0.0
    by_clock: ClassVar[bool] = True

    @property
    def q_len(self) -> int:
        return self.queries or self.length

    @property
    def variant(self) -> str:
        return self.name

    @property
    def shape(self) -> str:
        length = f"{self.queries} on {self.length}" if self.queries else self.length
        return f"{self.batch}, {self.heads}/{self.kv_heads}, {length}, {self.dim}"

    @property
    def _flops_of_score(self) -> int:
        return 2 * (self.dim + (self.v_dim or self.dim))

    def reduced(self) -> Self:
        """Long rows are cut first. Then it has fewer sequences, and then fewer heads."""
        queries = self.queries and min(self.queries, 4 * REDUCED_LENGTH)
        length = self.length if self.queries else min(self.length, REDUCED_LENGTH)
        group = self.heads // self.kv_heads
        of_group = self._flops_of_score * group * (queries or length) * length
        fitting = max(int(REDUCED_FLOPS / of_group), 2 if group == 1 else 1)
        least_batch = min(self.batch, 2 if self.mask else 1)
        kv_heads = min(self.kv_heads, max(fitting // least_batch, 1))
        batch = min(self.batch, max(fitting // kv_heads, least_batch), 512)
        sizes = {"batch": batch, "heads": group * kv_heads, "kv_heads": kv_heads, "length": length}
        return replace(self, queries=queries, **sizes)  # type: ignore[arg-type]

    def trial(self, device: torch.device, dtype: torch.dtype) -> Trial:
        draw = functools.partial(tokens_first, self.batch, device=device, dtype=dtype)
        q = draw(self.heads, self.q_len, self.dim)
        k, v = (draw(self.kv_heads, self.length, x) for x in (self.dim, self.v_dim or self.dim))
        mask, visible_share = self._make_mask(device, dtype)
        is_learnt = mask is not None and self.mask in ("shared bias", "bias")
        leaves = [q, k, v, mask] if mask is not None and is_learnt else [q, k, v]
        items, rows, checked = sample_of(q)

        def call_of(provider: str, dropout: float = self.dropout) -> Call:
            call = functools.partial(
                _function_of(provider), q, k, v, attn_mask=mask, dropout_p=dropout,
                is_causal=self.causal, enable_gqa=self.heads != self.kv_heads,
            )  # fmt: skip
            if provider not in SDPA_BACKENDS:
                return call
            return within(functools.partial(sdpa_kernel, SDPA_BACKENDS[provider]), call)

        def expected(own: Sequence[Tensor], precision: torch.dtype) -> Tensor:
            added = own[3] if is_learnt else mask
            added = added if added is None or len(added) == 1 else added[items]
            q, k, v = (x[items] for x in own[:3])
            return reference(q, k, v, dtype=precision, rows=rows, mask=added, causal=self.causal)[0]

        scores = int(self.batch * self.heads * self.q_len * self.length * visible_share)
        out_bytes = q.nbytes // self.dim * v.shape[3]
        return Trial(
            leaves, call_of, checked, expected,
            lambda: explain(q, k, v, mask=mask, causal=self.causal, dropout=self.dropout).backend,
            scores * self._flops_of_score, sum(x.nbytes for x in leaves) + out_bytes,
            functools.partial(call_of, dropout=0.0) if self.dropout else None,
        )  # fmt: skip

    def _make_mask(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor | None, float]:
        """Also the share of the scores that are visible."""
        keys, triangle = torch.arange(self.length, device=device), 0.5 + 0.5 / self.length
        if self.mask is None:
            return None, triangle if self.causal else 1
        if self.mask in ("shared bias", "bias"):
            shape = (self.batch if self.mask == "bias" else 1, self.heads, self.q_len, self.length)
            return torch.randn(shape, device=device, dtype=dtype), 1
        if self.mask == "additive causal":
            visible = (keys <= keys[:, None]).repeat(self.batch, 1, 1, 1)
        else:
            is_text = self.length <= LONGEST_PADDED_TEXT
            shortest = max(self.length // 4, 1) if is_text else self.length - 128
            lengths = torch.randint(shortest, self.length + 1, (self.batch, 1, 1, 1))
            visible = keys < lengths.to(device)
        share = int(visible.count_nonzero()) / visible.numel()
        if self.mask == "padding":
            return visible, share
        return torch.where(visible, 0, torch.finfo(dtype).min).to(dtype), share


def _function_of(provider: str) -> Callable[..., Tensor]:
    if provider == "heedful":
        return scaled_dot_product_attention
    if provider == "sdpa" or provider in SDPA_BACKENDS:
        return pytorch_sdpa
    if ":" not in provider:
        raise no_such_call(provider, "calls with SDPA's signature")
    function: Callable[..., Tensor] = pkgutil.resolve_name(provider)
    return function

"""Users' score and mask functions, given to us and to compiled FlexAttention."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

import heedful
from heedful._spec.reference import reference
from heedful._tools.bench.contenders import Call, block_mask_of, compiled_flex
from heedful._tools.bench.sections import Section, Target, with_passes
from heedful._tools.bench.workloads import Trial, Workload, no_such_call, sample_of, tokens_first

Function = Callable[..., Tensor]
FARTHEST = 128  # of the learnt relative positions


class Rule(NamedTuple):
    score_mod: Function | None = None
    mask_mod: Function | None = None
    built_in: dict[str, Any] | None = None  # the options that say the same


def make_rules(heads: int, length: int, table: Tensor) -> dict[str, Rule]:
    """`table` holds the learnt bias of each head and relative position."""
    window, half, device = length // 8, length // 2, table.device
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)
    ends = torch.tensor([0.04, 0.29, 0.38, 0.56, 0.57, 0.8, 0.93], device=device) * length
    documents = torch.bucketize(torch.arange(length, device=device), ends.long())
    width, side = 2 ** (length.bit_length() // 2), 2 ** ((length.bit_length() + 1) // 3)

    def causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return k <= q

    def near(a: Tensor, b: Tensor, reach: int) -> Tensor:
        return (a - b).abs() <= reach

    def in_video(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        in_frame = near(q // side % side, k // side % side, 4) & near(q % side, k % side, 4)
        return near(q // side**2, k // side**2, 1) & in_frame

    def block_diffusion(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        """A noisy copy of the text and then a clean one, in blocks of 16."""
        own, theirs = q % half // 16, k % half // 16
        clean = (k >= half) & torch.where(q >= half, theirs <= own, theirs < own)
        return clean | ((q < half) & (k < half) & (own == theirs))

    def relative(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score + table[h, (k - q).clamp(-FARTHEST, FARTHEST) + FARTHEST]

    def masked(keeps: Callable[[Tensor, Tensor], Tensor], **built_in: Any) -> Rule:
        return Rule(None, lambda b, h, q, k: keeps(q, k), built_in or None)

    return {
        "causal": Rule(None, causal, {"causal": True}),
        "window": masked(lambda q, k: (k <= q) & (q - k < window), window=(window - 1, 0)),
        "ALiBi": Rule(
            lambda s, b, h, q, k: s + slopes[h] * (k - q), causal, {"causal": True, "alibi": slopes}
        ),
        "documents": masked(
            lambda q, k: (k <= q) & (documents[q] == documents[k]),
            causal=True, documents=documents[None],
        ),
        "prefix": masked(lambda q, k: (k <= q) | (k < window)),
        "softcap": Rule(lambda s, b, h, q, k: 30 * torch.tanh(s / 30), causal),
        "learnt positions": Rule(relative),
        "dilated window": masked(lambda q, k: near(q, k, window) & ((q - k) % 2 == 0)),
        "global tokens": masked(lambda q, k: near(q, k, window // 2) | (q < 64) | (k < 64)),
        "2-D neighbourhood": masked(
            lambda q, k: near(q // width, k // width, 6) & near(q % width, k % width, 6)
        ),
        "3-D neighbourhood": Rule(None, in_video),
        "block diffusion": Rule(None, block_diffusion),
    }  # fmt: skip


@dataclass(frozen=True)
class FunctionCase(Workload):
    name: str = ""  # of the rule
    # How we get it: "block mask" is `flex_attention`, and the others are keywords of `attention`.
    given_as: str = "block mask"  # or "functions", "options"

    @property
    def variant(self) -> str:
        return f"{self.name}, as {'a ' * (self.given_as == 'block mask')}{self.given_as}"

    def reduced(self) -> Self:
        return replace(self, batch=1, heads=2, kv_heads=2, length=self.length // 32)

    def plain(self) -> "FunctionCase":
        return replace(self, given_as="options")

    def trial(self, device: torch.device, dtype: torch.dtype) -> Trial:
        draw = functools.partial(tokens_first, self.batch, device=device, dtype=dtype)
        q, k, v = (draw(x, self.length, self.dim) for x in (self.heads, *[self.kv_heads] * 2))
        table = q.new_empty(self.heads, 2 * FARTHEST + 1).normal_()
        leaves = [q, k, v, table] if self.name == "learnt positions" else [q, k, v]
        rule = make_rules(self.heads, self.length, table)[self.name]
        options = rule.built_in if self.given_as == "options" else _as_keywords(rule)
        items, rows, checked = sample_of(q)

        def call_of(provider: str) -> Call:
            if provider not in ("heedful", "flex") or options is None:
                raise no_such_call(provider, f"{self.name} in this form")
            if provider == "heedful" and self.given_as != "block mask":
                return functools.partial(heedful.attention, q, k, v, **options)
            blocks = rule.mask_mod and block_mask_of(
                rule.mask_mod, self.length, self.length, device
            )
            function = heedful.flex_attention if provider == "heedful" else compiled_flex()
            return functools.partial(function, q, k, v, rule.score_mod, blocks, enable_gqa=True)

        def expected(own: Sequence[Tensor], precision: torch.dtype) -> Tensor:
            rules = make_rules(self.heads, self.length, own[3] if len(own) > 3 else table)
            q, k, v = (x[items] for x in own[:3])
            return reference(q, k, v, dtype=precision, rows=rows, **_as_keywords(rules[self.name]))[
                0
            ]

        scores = self.batch * self.heads * self._count_visible(rule.mask_mod, device)
        return Trial(
            leaves, call_of, checked, expected,
            lambda: heedful.explain(q, k, v, **(options or {})).backend,
            4 * self.dim * scores, 2 * (q.nbytes + k.nbytes),
        )  # fmt: skip

    def _count_visible(self, mask_mod: Function | None, device: torch.device) -> int:
        if mask_mod is None:
            return self.length**2
        tokens = torch.arange(self.length, device=device)
        blocks = torch.split(tokens[:, None], max(2**24 // self.length, 1))
        return sum(int(mask_mod(0, 0, rows, tokens).count_nonzero()) for rows in blocks)


def _as_keywords(rule: Rule) -> dict[str, Any]:
    return {"score_mod": rule.score_mod, "mask_mod": rule.mask_mod}


_NAMES = list(make_rules(1, 8, torch.empty(0, device="cpu")))
_CASES = [FunctionCase(2, 16, 16, 8192, 128, name) for name in _NAMES]
_BUILT_IN = [replace(case, given_as="functions") for case in _CASES[:4]]
_FLEX, _PLAIN = ("flex",), ("plain",)
_LIKE_OPTIONS = [Target(_PLAIN, least=1 / 1.15)]
SECTIONS = [
    Section("functions", _CASES, _FLEX, (), [Target(_FLEX, 1.6, 1.1)]),
    Section(
        "functions, backward", with_passes(_CASES, "backward"), _FLEX, (), [Target(_FLEX, 1.4, 1.1)]
    ),
    Section("functions, against our options", _BUILT_IN, _PLAIN, _PLAIN, _LIKE_OPTIONS),
    Section(
        "functions, backward, against our options", with_passes(_BUILT_IN, "backward"),
        _PLAIN, _PLAIN, _LIKE_OPTIONS,
    ),
]  # fmt: skip

"""8-bit products, with all their preparation timed, and judged by their own error rule."""

import functools
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from heedful._api.functions import attention, explain
from heedful._spec import eight_bit_error
from heedful._tools.bench.contenders import Call
from heedful._tools.bench.everyday import EverydayCase
from heedful._tools.bench.sections import Section, Target
from heedful._tools.bench.workloads import Trial


@dataclass(frozen=True)
class EightBitCase(EverydayCase):
    precision: str = "int8"
    key_offset: float = 0.0  # changes no softmax, but would use up the range of plain rounding
    by_clock: ClassVar[bool] = False

    @property
    def variant(self) -> str:
        names = (f"{self.precision} products", self.causal and "causal", self.name)
        return ", ".join(x for x in names if x)

    def reduced(self) -> Self:
        return replace(self, heads=2, kv_heads=2, length=self.length // 32)

    def plain(self) -> EverydayCase:
        sizes = (self.batch, self.heads, self.kv_heads, self.length, self.dim)
        return EverydayCase(*sizes, causal=self.causal)

    def trial(self, device: torch.device, dtype: torch.dtype) -> Trial:
        exact = super().trial(device, dtype)
        q, k, v = exact.leaves
        k += self.key_offset
        options: dict[str, Any] = {"causal": self.causal, "precision": self.precision}

        def call_of(provider: str) -> Call:
            if provider == "heedful":
                return functools.partial(attention, q, k, v, **options)
            return exact.call_of(provider)

        def judge(found: Tensor, truth: Tensor) -> tuple[float, float]:
            """The offset must not raise the limit."""
            rounded = eight_bit_error.round_plainly(q, k - self.key_offset, v, self.precision)
            plain = exact.expected(rounded, torch.float64)
            return eight_bit_error.error_and_limit(found, truth, plain, self.precision)

        return exact._replace(
            call_of=call_of, judge=judge, backend=lambda: explain(q, k, v, **options).backend
        )


def _both(*cases: EightBitCase) -> list[EightBitCase]:
    return [replace(case, precision=x) for x in ("int8", "fp8") for case in cases]


_LONG = EightBitCase(1, 24, 24, 32768, 128)
_OTHERS = _both(
    replace(_LONG, causal=True),
    replace(_LONG, length=16384, dim=64),
    replace(_LONG, length=16384, dim=256),
    replace(_LONG, length=16384, name="keys offset by 20", key_offset=20.0),
)
_PEERS = ("cudnn", "plain")
SECTIONS = [
    Section(
        "8-bit products, 32k tokens", _both(_LONG), _PEERS, ("plain",),
        [Target(("cudnn",), least=x, only=name) for name, x in (("int8", 1.15), ("fp8", 1.35))],
    ),
    Section(
        "8-bit products, 4k tokens", _both(replace(_LONG, length=4096)), _PEERS, ("plain",),
        [Target(("plain",), least=1.0)],
    ),
    Section("8-bit products, other calls", _OTHERS, _PEERS, ("plain",)),
]  # fmt: skip

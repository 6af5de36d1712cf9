"""Packed documents in every model type that can be built tiny, against `eager` on each alone.

A type is right if every way of packing that it takes gives the logits of the documents alone, and
refused if heedful raises instead for some of them. Anything else fails.
"""

import argparse
import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import transformers
from model_types import KINDS, agree, summary, sweep, tiny_eager, twin_of
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

LENGTHS = 5, 3, 7
Way = Callable[[PreTrainedModel, Tensor, Tensor], Tensor]


def packed(lengths: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(5, 99, (1, sum(lengths)), generator=torch.Generator().manual_seed(0))
    return tokens, torch.cat([torch.arange(x) for x in lengths])[None]


def boundaries_of(positions: Tensor) -> Tensor:
    starts = (positions[0] == 0).nonzero()[:, 0].tolist()
    return torch.tensor([*starts, positions.shape[1]], dtype=torch.int32)


def logits(model: PreTrainedModel, tokens: Tensor, positions: Tensor | None, **more: Any) -> Tensor:
    found: Tensor = model(input_ids=tokens, position_ids=positions, **more).logits
    return found


def alone(model: PreTrainedModel, tokens: Tensor, positions: Tensor, told: bool = True) -> Tensor:
    lengths = boundaries_of(positions).diff().tolist()
    parts = zip(tokens.split(lengths, 1), positions.split(lengths, 1), strict=True)
    # Without a mask, the `eager` of some types is not causal.
    found = [
        logits(model, x, at if told else None, attention_mask=torch.ones_like(x), use_cache=False)
        for x, at in parts
    ]
    return torch.cat(found, 1)


def with_padding(model: PreTrainedModel, tokens: Tensor, positions: Tensor) -> Tensor:
    tokens, positions, real = (
        torch.nn.functional.pad(x, (0, 2)) for x in (tokens, positions, torch.ones_like(tokens))
    )
    return logits(model, tokens, positions, attention_mask=real, use_cache=False)[:, :-2]


def with_boundaries(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, told: bool = True
) -> Tensor:
    cu = boundaries_of(positions)
    longest = dict.fromkeys(("max_length_q", "max_length_k"), int(cu.diff().max()))
    more = {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu, "use_cache": False, **longest}
    return logits(model, tokens, positions if told else None, **more)


def in_steps(make_cache: Callable[[PreTrainedConfig], Any]) -> Way:
    """Documents begin in the prefill and in a step of one token, and go on in later steps."""

    def way(model: PreTrainedModel, tokens: Tensor, positions: Tensor) -> Tensor:
        cache, sizes = make_cache(model.config), [7, 1, 1, 1, 4, 1]
        steps = zip(tokens.split(sizes, 1), positions.split(sizes, 1), strict=True)
        return torch.cat([logits(model, *x, past_key_values=cache) for x in steps], 1)

    return way


UNTOLD = "boundaries alone"
WAYS: dict[str, Way] = {
    "positions": lambda model, *row: logits(model, *row, use_cache=False),
    "empty cache": lambda model, *row: logits(model, *row, use_cache=True),
    "ones": lambda model, *row: logits(
        model, *row, attention_mask=torch.ones_like(row[0]), use_cache=False
    ),
    "padding": with_padding,
    "boundaries": with_boundaries,
    UNTOLD: lambda model, *row: with_boundaries(model, *row, told=False),
    "dynamic steps": in_steps(lambda config: transformers.DynamicCache(config=config)),
    "static steps": in_steps(lambda config: transformers.StaticCache(config, max_cache_len=20)),
}


def takes(model: PreTrainedModel, eager: PreTrainedModel, way: Way, told: bool) -> bool:
    """Whether it serves one document in this way."""
    row = packed((sum(LENGTHS),))
    with contextlib.suppress(Exception):
        return agree(way(model, *row), alone(eager, *row, told))
    return False


def outcome(ours: PreTrainedModel, way: Way, expected: Tensor) -> str:
    tokens, positions = packed(LENGTHS)
    try:
        found = way(ours, tokens, positions)
    except Exception as error:
        if isinstance(error, ValueError) and "heedful" in str(error):
            return f"refused ({str(error).split(': ')[1].split('.')[0].split(';')[0]})"
        return f"raises {summary(error)}"
    if agree(found, expected):
        return "right"
    tokens[:, : LENGTHS[0]] += 1
    unmoved = agree(*(x[:, LENGTHS[0] :] for x in (way(ours, tokens, positions), found)))
    return "differs" if unmoved else "leaks"


def judge(kind: str, name: str) -> tuple[str, str]:
    """The verdict on a type, and its grounds."""
    try:
        eager, changes, apart = tiny_eager(kind, name, lambda x: alone(x, *packed(LENGTHS)))
    except Exception as error:
        return "not built", summary(error)
    if not apart.isfinite().all():
        return "not built", "its logits are not finite"
    ours, outcomes = twin_of(eager, kind, name, changes), defaultdict(list)
    for title, way in WAYS.items():
        told = title != UNTOLD
        if any(takes(x, eager, way, told) for x in (eager, ours)):
            outcomes[outcome(ours, way, alone(eager, *packed(LENGTHS), told))].append(title)
        else:
            outcomes["not served unpacked"].append(title)
    grounds = "; ".join(f"{x}: {', '.join(ways)}" for x, ways in outcomes.items())
    found = {x.split(" (")[0] for x in outcomes} - {"not served unpacked"}
    if found - {"right", "refused"}:
        return "fails", grounds
    if not found or agree(*(alone(eager, *packed(x)) for x in (LENGTHS, (sum(LENGTHS),)))):
        return "not built", "its logits would not show a leak"
    return "refused" if "refused" in found else "right", grounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types; by default, all of the kind")
    parser.add_argument("--kind", choices=("causal", "masked", "multimodal"), default="causal")
    arguments = parser.parse_args()
    sweep(arguments.types or KINDS[arguments.kind][1], functools.partial(judge, arguments.kind))


if __name__ == "__main__":
    main()

"""Every model type of transformers that can be built tiny, under "heedful" against "eager".

A type is right if its outputs agree, with padding and without, and a language model's generation
too. It is unserved if they agree and it never calls heedful. Where "sdpa" and "eager" disagree, it
may be as "sdpa". One that runs on none of the generic inputs is only loaded. Anything else fails.
"""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any
from unittest.mock import Mock

import torch
from model_inputs import TOKENS, Inputs, candidates
from model_types import KINDS, agree, attempts, one, summary, sweep, tiny_eager, twin_of
from torch import Tensor
from transformers import (
    AttentionInterface,
    AutoConfig,
    DynamicCache,
    EncoderDecoderCache,
    PreTrainedModel,
)

from heedful.integrations.transformers import HeedfulCache

Floats = dict[str, Tensor]  # by their place in an output
REFUSALS_OF_A_CACHE = "HeedfulCache", "keep only keys and values", "not used by the model"
SOUND = {"right", "refused", "not served by eager"}
RIGHT_PADDED = (torch.arange(12) < torch.tensor([[11], [12]])).long()
LEFT_PADDED = (torch.arange(12) >= torch.tensor([[3], [0]])).long()


def floats_in(output: Any, path: str = "") -> Floats:
    if isinstance(output, Tensor):
        return {path: output} if output.is_floating_point() and output.numel() else {}
    if isinstance(output, tuple | list):
        output = dict(enumerate(output))
    parts = output.items() if isinstance(output, dict) else ()
    return {x: y for name, part in parts for x, y in floats_in(part, f"{path}/{name}").items()}


def forward(inputs: Inputs) -> Callable[[Any], Floats]:
    def way(model: Any) -> Floats:
        torch.manual_seed(0)  # some drop patches at random
        return floats_in(model(**inputs))

    return way


def padded(inputs: Inputs) -> Callable[[Any], Floats]:
    """Under "eager", padding that sees no key averages all values, and so is left out."""

    def way(model: Any) -> Floats:
        found = forward(inputs | {"attention_mask": RIGHT_PADDED})(model)
        real = RIGHT_PADDED.bool()
        return {path: x[real] if x.shape[:2] == real.shape else x for path, x in found.items()}

    return way


def gradients(inputs: Inputs) -> Callable[[Any], Floats]:
    def way(model: Any) -> Floats:
        with torch.enable_grad():
            output = next(iter(forward(inputs)(model).values()))
            output.nan_to_num(0, 0, 0).sin().sum().backward()
        # Together, since some are zero but for rounding.
        found = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
        return {"gradients": torch.cat(found)}

    return way


def our_cache(model: PreTrainedModel) -> HeedfulCache | EncoderDecoderCache:
    cache = HeedfulCache(model.config)
    return EncoderDecoderCache(cache, DynamicCache()) if model.config.is_encoder_decoder else cache


def generation(has_our_cache: bool) -> Callable[[Any], Floats]:
    def way(model: Any) -> Floats:
        is_ours = has_our_cache and model.config._attn_implementation == "heedful"
        found = model.generate(
            TOKENS, attention_mask=LEFT_PADDED, max_new_tokens=3, min_new_tokens=3,
            do_sample=False, output_logits=True, return_dict_in_generate=True,
            **({"past_key_values": our_cache(model)} if is_ours else {}),
        )  # fmt: skip
        return floats_in(found.logits)

    return way


def first_taken(model: PreTrainedModel) -> Inputs:
    first: Exception | None = None  # alone, since each holds on to its pass's tensors
    for inputs in candidates(model):
        # Without a mask, the `eager` of some types is not causal.
        masked = [inputs | {"attention_mask": torch.ones_like(TOKENS)}] * ("input_ids" in inputs)
        for given in (*masked, inputs):
            try:
                forward(given)(model)
                return given
            except Exception as error:
                first = first or error
    raise first or ValueError("it takes none of the generic inputs")


def outcome(ours: Any, eager: Any, way: Callable[[Any], Floats]) -> str:
    try:
        expected = way(eager)
    except Exception:
        return "not served by eager"
    try:
        found = way(ours)
    except Exception as error:
        is_refusal = any(x in str(error) for x in REFUSALS_OF_A_CACHE)
        return "refused" if is_refusal else f"raises {summary(error)}"
    for path, truth in expected.items():
        if path not in found:
            if "attentions" in path:  # "eager" may return weights that nobody asked for
                continue
            return f"lacks {path}"
        # Detectors and masked logits hold infinities.
        finite = (x.nan_to_num(0, 0, 0) for x in (found[path], truth))
        if not (found[path].isfinite().equal(truth.isfinite()) and agree(*finite)):
            return f"differs in {path}"
    return "right"


def only_loaded(kind: str, name: str, cause: Exception) -> tuple[str, str]:
    with contextlib.suppress(Exception), torch.device("meta"):
        for changes in (next(attempts(name)), {}):
            with contextlib.suppress(Exception):
                one(kind, name, changes, "eager")
                try:
                    one(kind, name, changes, "heedful")
                except Exception as error:
                    return "fails", f"loading raises {summary(error)}"
                return "loads", summary(cause)
    return "not built", summary(cause)


def judge(name: str, with_gradients: bool = False) -> tuple[str, str]:
    kind = next(x for x in ("causal", "multimodal", "base", "masked") if name in KINDS[x][1])
    if kind == "causal" and name in KINDS["base"][1] and is_encoder_decoder(name):
        kind = "base"  # which has the decoder too
    try:
        eager, changes, inputs = tiny_eager(kind, name, first_taken)
    except Exception as error:
        return only_loaded(kind, name, error)
    try:
        ours = twin_of(eager, kind, name, changes)
    except Exception as error:
        return "fails", f"loading raises {summary(error)}"
    ways = {"forward": forward(inputs)}
    if "attention_mask" in inputs:
        ways["padded"] = padded(inputs)
    if with_gradients:
        ways["gradients"] = gradients(inputs)
    if kind in ("causal", "multimodal") and "input_ids" in inputs:
        ways |= {"generate": generation(False), "HeedfulCache": generation(True)}
    attend = AttentionInterface()["heedful"]
    AttentionInterface.register("heedful", counted := Mock(side_effect=attend))
    outcomes = {title: outcome(ours, eager, way) for title, way in ways.items()}
    AttentionInterface.register("heedful", attend)
    grounds = "; ".join(f"{title}: {x}" for title, x in outcomes.items() if x != "right")
    if set(outcomes.values()) <= SOUND:
        return "right" if counted.called else "unserved", grounds
    sdpa = twin_of(eager, kind, name, changes, None)  # in each of its parts that has "sdpa"
    doubted = (ways[title] for title, x in outcomes.items() if x not in SOUND)
    if all(outcome(ours, sdpa, way) == "right" for way in doubted):
        return "as sdpa", grounds
    return "fails", grounds


def is_encoder_decoder(name: str) -> bool:
    with contextlib.suppress(Exception):
        return bool(AutoConfig.for_model(name).is_encoder_decoder)
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types; by default, all")
    parser.add_argument("--gradients", action="store_true", help="compare these too")
    arguments = parser.parse_args()
    names = sorted({name for _, names in KINDS.values() for name in names})
    sweep(arguments.types or names, lambda name: judge(name, arguments.gradients))


if __name__ == "__main__":
    main()

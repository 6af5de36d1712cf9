"""Each operator's call, planned anew and made once. Each returns the results that are checked."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heedful._cache import formats
from heedful._dispatch.choice import backend_for
from heedful._ops import cache_ops, rotary_ops
from heedful._ops.library import unflatten
from heedful._spec.cache_problem import check_addition, check_cached_call
from heedful._spec.gradients import Request, Results, Wanted
from heedful._spec.kv_source import Reading, Store
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import check_call
from heedful._spec.rotary import Rotation

Arguments = dict[str, Any]  # an operator's, by name and in order
Outputs = list[Tensor | None]


def _attention(arguments: Arguments) -> Outputs:
    tensors, variant, *_ = unflatten([*arguments.values()], Tensors, Variant)
    if variant.dropout > 0:
        return _forward(arguments | {"seed": tensors.q.new_ones(2, dtype=torch.int32)})
    problem = check_call(tensors, variant)
    return list(backend_for(problem, arguments["backend"]).plan(problem)(tensors))


def _forward(arguments: Arguments) -> Outputs:
    """With the backward pass, if the arguments are that operator's."""
    tensors, variant, *_ = unflatten([*arguments.values()], Tensors, Variant)
    problem, seed = check_call(tensors, variant), arguments["seed"]
    serving = backend_for(problem, arguments["backend"])
    out, statistics, remainder = serving.plan_training(problem)(tensors, seed)
    if "d_out" not in arguments:
        return [out, statistics[0]]
    results = Results(seed, out, statistics, remainder, arguments["d_out"], arguments["d_lse"])
    request = Request(Wanted(*arguments["wanted"]), arguments["deterministic"])
    return [out, *serving.plan_backward(problem, results, request)(tensors, results)]


def _cached_attention(arguments: Arguments) -> Outputs:
    tensors, variant, store, reading, _ = unflatten(
        [*arguments.values()], Tensors, Variant, Store, Reading
    )
    problem = check_cached_call(tensors, variant, (store, reading))
    out, lse = backend_for(problem, arguments["backend"]).plan(problem)(tensors, store)
    return [out, None if reading.keeps_parts else lse]


def _append(arguments: Arguments) -> Outputs:
    """On a copy, so that each candidate finds the cache as it was."""
    copies = (
        x.clone() if isinstance(x, Tensor) and not name.startswith("new_") else x
        for name, x in arguments.items()
    )
    k, v, (store, reading), new, _ = cache_ops.unflatten_append((*copies,))
    problem = check_addition(k, v, (store, reading), new)
    backend_for(problem, arguments["backend"]).plan_append(problem, new)(k, v, store, new)
    sides = zip(store.sides(k, v), reading.sides, strict=True)
    return [formats.dequantize(rows, name, dim, new.k.dtype) for rows, (name, dim) in sides]


def _rotate(arguments: Arguments) -> Outputs:
    *given, backend = arguments.values()
    rotation = Rotation(*given)
    return [rotary_ops.plan({}, rotation, backend)(rotation)]


REPLAYS: dict[str, Callable[[Arguments], Outputs]] = {
    "attention": _attention,
    "attention_forward": _forward,
    "attention_backward": _forward,
    "cached_attention": _cached_attention,
    "append": _append,
    "rotate": _rotate,
}


def true_outputs(operator: str, arguments: Arguments) -> Outputs:
    """From the `torch` back end, in the next wider dtype. An append only moves values."""

    def widen(name: str, x: Any) -> Any:
        if name not in ("q", "k", "v", "x", "d_out") or not x.is_floating_point():
            return x
        return x.to(torch.float32 if x.itemsize == 2 else torch.float64)

    if operator != "append":
        arguments = {name: widen(name, x) for name, x in arguments.items()}
    return REPLAYS[operator](arguments | {"backend": "torch"})

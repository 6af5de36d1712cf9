"""Dropout's seed in a compiled graph whose backward pass may compute it again.

To save memory, the compiler may repeat any operation, also a random one. It restores the
generator only for those that are marked for recomputation, and Inductor loses that mark from the
random operations that it knows. So here the seed has an operator of its own, and the mark.
"""

import torch
from torch import Tensor

from heedful._spec import torch_private as private
from heedful._spec.errors import UnsupportedError

_library = torch.library.Library("heedful", "FRAGMENT")
# `number` keeps the compiler from taking two draws for one.
_library.define(
    "seed(int number, *, Device device) -> Tensor", tags=torch.Tag.nondeterministic_seeded
)


def fresh_seed(device: torch.device) -> Tensor:
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)


def may_be_recomputed() -> bool:
    """Whether a graph is being traced for training, with less than the full memory budget."""
    tracing = private.proxy_mode()
    if tracing is None:
        return False
    from torch.fx import traceback

    config = private.partitioner_config()
    annotations = traceback.get_current_meta().get("custom") or {}
    name = getattr(traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None)  # newer releases have it
    budget = annotations.get(name, config.activation_memory_budget)
    if budget >= 1 and not config.aggressive_recomputation:
        return False
    inputs = tracing.tracer.graph.find_nodes(op="placeholder")
    return any("tangents" in str(x.target) for x in inputs)  # as the compiler tells them itself


def repeatable_seed(device: torch.device) -> Tensor:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils.checkpoint import CheckpointPolicy

    if "Vmap" in private.transforms():
        raise UnsupportedError(
            "dropout under vmap cannot be compiled with an activation_memory_budget below 1, "
            "since the backward pass could drop other weights"
        )
    graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
    operator = torch.ops.heedful.seed.default
    seed: Tensor = operator(len(graph.nodes), device=device)
    node = graph.find_nodes(op="call_function", target=operator)[-1]
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return seed


_library.impl("seed", lambda number, device: fresh_seed(device), "CompositeExplicitAutograd")
torch.library.register_fake(
    "heedful::seed",
    lambda number, device: torch.empty(2, dtype=torch.int32, device=device),
    lib=_library,
)

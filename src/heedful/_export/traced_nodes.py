"""Turning a node of one of our operators into its traced form."""

from typing import Any

import torch
from torch.fx import Node

from heedful._export.graphs import arguments_of
from heedful._export.traced_ops import APPEND_PARAMETERS, APPENDED, TRACED_OPS, written_by_append
from heedful._ops import cache_ops
from heedful._spec import torch_private as private
from heedful._spec.errors import UnsupportedError

# These need no traced form: they are defined by PyTorch's operations.
COMPOSITE = (torch.ops.heedful.attention_weights.default, torch.ops.heedful.merge.default)


def use_traced_op(node: Node, name: str, backend: str | None) -> None:
    if node.target is private.functionalized_call and node.args[0] is cache_ops.APPEND:
        _unwrap_append(node)
    is_traced = node.target in (APPENDED, *TRACED_OPS.values())
    traced = node.target if is_traced else TRACED_OPS.get(node.target)
    if traced is None:
        _refuse_if_ours(node, name)
        return
    given = arguments_of(node)
    if given.get("dropout"):
        raise UnsupportedError(f"node {name} has dropout: export the model in eval mode")
    if precision := given.get("precision"):
        raise UnsupportedError(f"node {name} has precision={precision!r}, which needs heedful")
    given["backend"] = backend or given["backend"]
    if given["backend"] == "hopper":
        raise UnsupportedError(
            f"node {name} was exported with back end hopper forced, whose kernels need heedful"
        )
    node.target, node.args, node.kwargs = traced, tuple(given.values()), {}


def _unwrap_append(node: Node) -> None:
    """Functionalization lists the written tensors apart, and returns them after a None."""
    wrapped: dict[str, Any] = dict(node.kwargs)
    bases = wrapped.pop("_all_bases")
    places = {name: wrapped.pop(f"_{name}_base_index") for name in cache_ops.WRITTEN}
    given = wrapped | {name: None if x is None else bases[x] for name, x in places.items()}
    order = [1 + places[name] for name in written_by_append(given)]
    if given.keys() != APPEND_PARAMETERS.keys() or len(order) != len(bases):
        return  # it writes to views
    node.target, node.args, node.kwargs = APPENDED, tuple(given[x] for x in APPEND_PARAMETERS), {}
    node.meta["val"] = [node.meta["val"][x] for x in order]
    for item in list(node.users):
        if item.args[1] == 0:
            node.graph.erase_node(item)
        else:
            item.update_arg(1, order.index(item.args[1]))


def _refuse_if_ours(node: Node, name: str) -> None:
    """Functionalization splits a call with gradients, and hides an append to a tensor's views."""
    for target in (node.target, *node.args[:1]):
        is_ours = isinstance(target, private.OpOverload) and target.namespace == "heedful"
        if is_ours and target not in COMPOSITE:
            raise UnsupportedError(
                f"node {name} calls {target} in a form that needs heedful: "
                "do this before run_decompositions()"
            )

"""Turning a node of one of our operators into its traced form."""

import torch
from torch.fx import Node

from heedful._export.graphs import arguments_of
from heedful._export.traced_ops import TRACED_OPS
from heedful._spec import torch_private as private
from heedful._spec.errors import UnsupportedError

# These need no traced form: they are defined by PyTorch's operations.
COMPOSITE = (torch.ops.heedful.attention_weights.default, torch.ops.heedful.merge.default)


def use_traced_op(node: Node, name: str, backend: str | None) -> None:
    traced = node.target if node.target in TRACED_OPS.values() else TRACED_OPS.get(node.target)
    if traced is None:
        _refuse_if_ours(node, name)
        return
    given = arguments_of(node)
    if given.get("dropout"):
        raise UnsupportedError(f"node {name} has dropout: export the model in eval mode")
    given["backend"] = backend or given["backend"]
    if given["backend"] == "hopper":
        raise UnsupportedError(
            f"node {name} was exported with back end hopper forced, whose kernels need heedful"
        )
    node.target, node.args, node.kwargs = traced, tuple(given.values()), {}


def _refuse_if_ours(node: Node, name: str) -> None:
    """Functionalization wraps an append, and splits a call with gradients into its passes."""
    for target in (node.target, *node.args[:1]):
        is_ours = isinstance(target, private.OpOverload) and target.namespace == "heedful"
        if is_ours and target not in COMPOSITE:
            raise UnsupportedError(
                f"node {name} calls {target} in a form that needs heedful: "
                "do this before run_decompositions()"
            )

"""Changing the graphs of an exported program."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node


def _check_program(program: object) -> None:
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            "program: expected the ExportedProgram that torch.export.export returns, "
            f"found {type(program).__name__}"
        )


def is_on_gpu(program: ExportedProgram) -> bool:
    _check_program(program)
    values = (node.meta.get("val") for node in program.graph.nodes)
    return any(isinstance(x, torch.Tensor) and x.is_cuda for x in values)


def rewritten(program: ExportedProgram, change: Callable[[Node, str], None]) -> ExportedProgram:
    """A copy that shares the weights, after `change` has seen each call and its full name."""
    _check_program(program)
    result = copy.copy(program)
    result._graph_module = copy.deepcopy(program.graph_module)
    result._graph_signature = copy.deepcopy(program.graph_signature)
    # `no_grad`, `autocast` and `torch.cond` put their bodies in graphs of their own.
    for path, module in result.graph_module.named_modules():
        if isinstance(module, GraphModule):
            for node in list(module.graph.nodes):
                if node.op == "call_function":
                    change(node, f"{path}.{node.name}" if path else node.name)
            module.recompile()
    result.validate()
    return result


def arguments_of(node: Node) -> dict[str, Any]:
    """Every argument of an operator's call, by name and in order."""
    schema = node.target._schema  # type: ignore[union-attr]
    given = dict(zip((x.name for x in schema.arguments), node.args, strict=False)) | dict(
        node.kwargs
    )
    return {x.name: given.get(x.name, x.default_value) for x in schema.arguments}


def autocasts(root: GraphModule, name: str) -> dict[str, torch.dtype | None]:
    """By device type, what autocast does to the node with this full name."""
    found, module = {}, root
    for child in name.split(".")[:-1]:
        for reference in module.graph.find_nodes(op="get_attr", target=child):
            for user in reference.users:
                if user.target is torch.ops.higher_order.wrap_with_autocast:
                    device, dtype, enabled = user.args[:3]
                    found[device] = (dtype or torch.get_autocast_dtype(device)) if enabled else None
        module = getattr(module, child)
    return found

"""Turning a node of PyTorch's attention into one of ours."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from heedful._api.sdpa import is_partly_broadcast, scaled_dot_product_attention
from heedful._export.graphs import arguments_of
from heedful._runtime.shapes import is_symbol, surely

_WHOLE = "aten::scaled_dot_product_attention"
# What `run_decompositions` may leave of it. Each returns a tuple that starts with the output.
_KERNELS = tuple(
    f"aten::_scaled_dot_product_{name}"
    for name in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
    )
)


class LeftAloneError(Exception):
    """Says why a node stays as it is."""


def is_sdpa(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.name.startswith("aten::") and "_dot_product" in schema.name


def replace(node: Node, autocasts: dict[str, torch.dtype | None]) -> None:
    outputs = _output_nodes(node)
    given = arguments_of(node)
    if given["dropout_p"] != 0:
        raise LeftAloneError("it has dropout, and heedful would drop other weights")
    mask = given.get("attn_mask", given.get("attn_bias"))
    inputs = [given["query"], given["key"], given["value"], *([] if mask is None else [mask])]
    settings = {name: given[name] for name in ("is_causal", "scale")}
    settings["enable_gqa"] = given.get("enable_gqa", True)
    expected = outputs[0].meta["val"]
    dtype = expected.dtype
    if dtype != torch.float64 and node in outputs:
        dtype = autocasts.get(expected.device.type) or dtype
    ours = _trace([x.meta["val"] for x in inputs], settings, expected, dtype)

    graph, placeholders = node.graph, ours.graph.find_nodes(op="placeholder")
    copies = dict(zip(placeholders, inputs, strict=True))
    with graph.inserting_before(node):
        result = graph.graph_copy(ours.graph, copies)
    assert isinstance(result, Node)
    for source, copy in copies.items():
        if source.op != "placeholder":
            copy.meta = node.meta | {"val": source.meta["val"]}
            copy.meta.pop("tensor_meta", None)
    for output in outputs:
        output.replace_all_uses_with(result)
    for old in dict.fromkeys([*node.users, node]):
        graph.erase_node(old)
    result.name = outputs[0].name  # the program's signature knows its outputs by name


def _output_nodes(node: Node) -> list[Node]:
    name = node.target._schema.name  # type: ignore[union-attr]
    if name == _WHOLE:
        return [node]
    if name not in _KERNELS:
        raise LeftAloneError(f"heedful has no counterpart of {name}")
    used = [x for x in node.users if x.users or x.args[1:] == (0,)]
    if not used or any(x.target is not operator.getitem or x.args[1] != 0 for x in used):
        raise LeftAloneError("the program uses more of its results than the output")
    return used


def _trace(
    inputs: list[Any], settings: dict[str, Any], expected: Tensor, dtype: torch.dtype
) -> GraphModule:
    def attend(*tensors: Any) -> Tensor:
        # Autocast would cast for PyTorch's operator, but does not know ours.
        q, k, v = (x if x.dtype == dtype else x.to(dtype) for x in tensors[:3])
        out = scaled_dot_product_attention(q, k, v, *tensors[3:], **settings)
        return _in_order_of(expected, out)

    with inputs[0].fake_mode, torch.no_grad():
        if _loops_over_symbol(inputs, expected):
            raise LeftAloneError("it broadcasts over some of several dynamic batch dimensions")
        try:
            # Detached, since the tracer would merge inputs that are one tensor.
            traced: GraphModule = make_fx(attend)(*(x.detach() for x in inputs))
        except (TypeError, ValueError) as error:
            raise LeftAloneError(f"heedful refuses its arguments: {error}") from None
    traced.graph.eliminate_dead_code()
    return traced


def _loops_over_symbol(inputs: list[Tensor], out: Tensor) -> bool:
    """Such calls are served an item at a time, and a trace of that would fix their number."""
    batch = out.shape[:-3]
    if not any(map(is_symbol, batch[:-1])):
        return False
    padded = (x[(None,) * (out.dim() - x.dim())] for x in inputs)
    return any(is_partly_broadcast(x.expand(*batch, -1, -1, -1)) for x in padded)


def _in_order_of(expected: Tensor, out: Tensor) -> Tensor:
    """Later nodes may view the output in ways that only its old strides allow."""
    axes = zip(out.shape, out.stride(), expected.stride(), strict=True)
    if all(surely(size == 1) or surely(ours == theirs) for size, ours, theirs in axes):
        return out
    order = expected.dim_order()
    return out.permute(order).contiguous().permute([order.index(x) for x in range(len(order))])

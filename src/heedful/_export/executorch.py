"""Lowering a decomposed program for ExecuTorch's runtime."""

import warnings
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import ExportedProgram
from torch.fx import Node

from heedful._export.graphs import arguments_of
from heedful._spec.errors import UnsupportedError


def check_node(node: Node, name: str) -> None:
    """ExecuTorch would write a file for some of these, which its runtime then cannot load."""
    if isinstance(result := node.meta.get("val"), torch.Tensor) and not result.is_cpu:
        raise UnsupportedError(f"expected a program on the CPU, found {name} on {result.device}")
    if getattr(node.target, "namespace", None) == "heedful":
        given = arguments_of(node)
        if any(given.get(x) is not None for x in ("k_format", "v_format", "page_table")):
            raise UnsupportedError(
                f"node {name} uses a quantized or paged cache, "
                "for which ExecuTorch's CPU runtime lacks operators"
            )


def lower_for_cpu(program: ExportedProgram) -> Any:
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    # Without this pass a cache's lengths and pages would start as whatever the memory held.
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mutation on a buffer")  # which asks for that pass
        return edge.to_executorch(config)

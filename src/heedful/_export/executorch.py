"""Lowering programs for ExecuTorch's runtime."""

import warnings
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import ExportedProgram
from torch.fx import Node

from heedful._export.graphs import arguments_of
from heedful._spec.errors import UnsupportedError


def check_for_cpu(node: Node, name: str) -> None:
    """ExecuTorch would write a file for some of these, which its runtime then cannot load."""
    if isinstance(result := node.meta.get("val"), torch.Tensor) and not result.is_cpu:
        raise UnsupportedError(
            f"expected a program on the CPU or a CUDA device, found {name} on {result.device}"
        )
    if getattr(node.target, "namespace", None) == "heedful":
        given = arguments_of(node)
        if any(given.get(x) is not None for x in ("k_format", "v_format", "page_table")):
            raise UnsupportedError(
                f"node {name} uses a quantized or paged cache, "
                "for which ExecuTorch's CPU runtime lacks operators"
            )


def lower_for_cpu(decomposed: ExportedProgram) -> Any:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return _serialized(to_edge_transform_and_lower(decomposed, partitioner=[XnnpackPartitioner()]))


def lower_for_gpu(methods: dict[str, ExportedProgram]) -> Any:
    """Each standalone program becomes one call of the CUDA delegate, which holds its buffers."""
    from executorch.backends.cuda.cuda_backend import CudaBackend
    from executorch.backends.cuda.cuda_partitioner import CudaPartitioner

    partitioners = {
        name: [CudaPartitioner([CudaBackend.generate_method_name_compile_spec(name)])]
        for name in methods
    }
    # AOTInductor also takes operators that the edge dialect lacks.
    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(methods, partitioner=partitioners, compile_config=config)
    return _serialized(edge)


def _serialized(edge: Any) -> Any:
    # Without this pass a cache's lengths and pages would start as whatever the memory held.
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mutation on a buffer")  # which asks for that pass
        return edge.to_executorch(config)

"""The names of PyTorch's that the library uses and that are not public.

They stand here so that a new release has one file to break. Functions are bound once, which also
saves each call the lookups.
"""

from typing import Any

import torch
from torch._appdirs import user_cache_dir
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only

TRACED_TYPES = FakeTensor, FunctionalTensor
DispatchMode = TorchDispatchMode
FunctionalMode = FunctionalTensorMode
functionalized_call = torch.ops.higher_order.auto_functionalized_v2
map_tree_leaves = tree_map_only
OpOverload = torch._ops.OpOverload
cache_folder_of: Any = user_cache_dir
disable_dynamo = _disable_dynamo
cpu_attention = torch._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
spin_gpu: Any = torch.cuda._sleep
disabled_torch_function = torch._C._disabled_torch_function_impl
below_autograd = torch._C._AutoDispatchBelowAutograd

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
is_jit_tracing = torch._C._is_tracing
is_transformed = torch._C._are_functorch_transforms_active
count_dispatch_modes = torch._C._len_torch_dispatch_stack
dispatch_modes = _get_current_dispatch_mode_stack
backward_pass_number = torch._C._current_graph_task_id

# A build without CUDA has none of these. The public ones take several times as long.
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def transforms() -> set[str]:
    """Those of `torch.func` that are active, such as "Vmap"."""
    return {x.key().name for x in torch._C._functorch.get_interpreter_stack() or ()}


def saved_tensors_hook() -> object:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


def proxy_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)


def partitioner_config() -> Any:
    from torch._functorch import config

    return config


def checkpoint_classes() -> tuple[Any, Any]:
    """Those that hold the function of a reentrant checkpoint, and of any other."""
    from torch.utils import checkpoint

    return checkpoint.CheckpointFunction._backward_cls, checkpoint._CheckpointFrame


def keeps_triton_ops_whole() -> bool:
    """True while `torch.export` traces, and false while a compiler does."""
    from torch.export._trace import custom_triton_ops_decomposition_disabled

    return custom_triton_ops_decomposition_disabled()  # type: ignore[no-any-return]


def mark_static_address(x: torch.Tensor) -> None:
    torch._dynamo.mark_static_address(x)


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """`apply` without its Python wrapper, which inspects `forward` at each call.

    It is only for calls outside the transforms of `torch.func`.
    """
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]

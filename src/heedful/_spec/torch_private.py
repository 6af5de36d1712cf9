"""The names of PyTorch's that the library uses and that are not public.

They stand here so that a new release has one file to break. Functions are bound once, which also
saves each call the lookups.
"""

import copy
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch._appdirs import user_cache_dir
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_map_only

from heedful._spec.after_import import after_import
from heedful._spec.errors import UnsupportedError

F = TypeVar("F")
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
softmax_backward = torch._softmax_backward_data
assume: Any = torch._check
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
without_dispatch_modes = _disable_current_modes

# For standing in for PyTorch's attention.
SDPA = torch._C._nn.scaled_dot_product_attention  # whatever `torch.nn.functional` holds by now
FUSED_MULTI_HEAD = "_native_multi_head_attention"
SOFTMAX = "_softmax"
FUSED_ATTENTION = tuple(
    f"_scaled_dot_product_{x}"
    for x in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
    )
)
COMPILED_MODULE = "_orig_mod"  # the attribute of the wrapper that `torch.compile` returns
sdpa_choice = torch._fused_sdp_choice
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

# A build without CUDA has none of these. The public ones take several times as long.
empty_on_current_gpu: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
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


def constant_under_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def decompositions(more: list[Any]) -> dict[Any, Any]:
    """Those that leave only ATen's core operations, and those of some `more`."""
    from torch._decomp import core_aten_decompositions, get_decompositions

    return {**core_aten_decompositions(), **get_decompositions(more)}


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """`apply` without its Python wrapper, which inspects `forward` at each call.

    It is only for calls outside the transforms of `torch.func`.
    """
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def pytorchs_sdpa(*arguments: Any, **options: Any) -> torch.Tensor:
    """PyTorch's own kernel, whichever others the operator has."""
    operator = torch.ops.aten.scaled_dot_product_attention.default
    return operator._op_dk(_COMPOSITE, *arguments, **options)  # type: ignore[no-any-return]


def pass_on(operator: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
    """From a kernel for the key BackendSelect to that of the tensors' device."""
    return operator.redispatch(keys & _BELOW_BACKEND_SELECT, *arguments, **options)


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()


def has_torch_dispatch(x: torch.Tensor) -> bool:
    return type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def jagged_facts(x: Any) -> tuple[int, int | None, int]:
    """The ragged dimension, the shortest length if it is known, and the longest."""
    return x._ragged_idx, x._maybe_min_seqlen, x._get_max_seqlen()


def wrap_attention_of_subclasses(wrap: Callable[[Any], Any]) -> None:
    """Jagged tensors and `CausalBias` have functions of their own, which call no SDPA operator."""

    def for_jagged(ops: Any) -> None:
        ops.jagged_scaled_dot_product_attention = wrap(ops.jagged_scaled_dot_product_attention)

    def for_bias(bias: Any) -> None:
        bias.CausalBias._dispatch = staticmethod(wrap(bias.CausalBias._dispatch))

    after_import("torch.nested._internal.ops", for_jagged)
    after_import("torch.nn.attention.bias", for_bias)


class DynamoCall:
    """A call of one of PyTorch's functions, as Dynamo meets it."""

    def __init__(self, translator: Any, arguments: tuple[Any, ...], options: dict[str, Any]):
        self._translator, self._arguments, self._options = translator, arguments, options

    def ask(self, function: Callable[..., Any]) -> Any:
        """The constant that a function gives for the arguments. What it reads is guarded."""
        return self.trace(function).as_python_constant()

    def trace(self, function: Any, *constants: Any) -> Any:
        """Go on with a function of the constants and the arguments, in place of PyTorch's."""
        from torch._dynamo.variables import ConstantVariable, UserFunctionVariable

        arguments = [*map(ConstantVariable.create, constants), *self._arguments]
        return UserFunctionVariable(function).call_function(
            self._translator, arguments, dict(self._options)
        )

    def rehearse(self, function: Callable[..., Any]) -> Any:
        """Run a function on fake tensors, outside the graph."""
        from torch._dispatch.python import enable_python_dispatcher

        def example(x: Any) -> Any:
            if x.is_python_constant():
                return x.as_python_constant()
            return x.as_proxy().node.meta["example_value"]

        options = {name: example(x) for name, x in self._options.items()}
        with self._translator.fake_mode, enable_python_dispatcher():
            return function(*map(example, self._arguments), **options)


def handle_in_dynamo(handlers: dict[Any, Callable[[DynamoCall], Any]]) -> None:
    """A handler returns None to leave the call as it is. Code compiled so far is dropped."""

    def adapt(handler: Callable[[DynamoCall], Any]) -> Any:
        return lambda _, tx, *arguments, **options: handler(DynamoCall(tx, arguments, options))

    def install(dynamo: ModuleType) -> None:
        known = dynamo.variables.TorchInGraphFunctionVariable._get_handlers()
        known.update({function: adapt(handler) for function, handler in handlers.items()})
        dynamo.reset_code_caches()

    after_import("torch._dynamo", install)


def never_compiled(function: Any) -> Any:
    """As `torch.compiler.disable`, which would import Dynamo."""
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

    def run(*arguments: Any, **options: Any) -> Any:
        previous = set_eval_frame(None)
        try:
            return function(*arguments, **options)
        finally:
            set_eval_frame(previous)

    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(run.__code__, skip)
    return run


def is_recording() -> bool:
    """Whether `make_fx` or `torch.export` is at work in this thread, or tensors are fake."""
    if not count_dispatch_modes():
        return False
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(x) for x in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL))


def has_hooks(module: Any) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    return any(len(x) > 0 for x in (*hooks, module._backward_pre_hooks))


@functools.cache
def mend_wrapper_arrays() -> None:
    """Older AOTInductors reuse a declared array by the `id` of a bound method that has since died.

    With Triton kernels that take views, a package's C++ then fails to compile, at random.
    """
    if torch.__version__ >= "2.14":
        return
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    declare = CppWrapperCpu.codegen_int_array_var

    def keeping_writers(self: Any, array: str, writeline: Any, *others: Any, **named: Any) -> str:
        writers = vars(self).setdefault("_heedful_writers", {})
        return declare(self, array, writers.setdefault(writeline, writeline), *others, **named)

    CppWrapperCpu.codegen_int_array_var = keeping_writers  # type: ignore[method-assign,assignment]


def remember_analyses_of(kernel: Any) -> None:
    """To learn what a Triton kernel writes, tracers generate its code four times for each launch.

    That is most of the time that a deep model takes to compile.
    """
    from torch._higher_order_ops import triton_kernel_wrap as tracer

    if not _analyses:
        for name in ("identify_accessed_tensors", "identify_mutated_tensors"):  # by release
            if hasattr(tracer, name):
                setattr(tracer, name, _remembering(getattr(tracer, name), tracer.log))
    _analyses[kernel.fn] = {}


_analyses: dict[Callable[..., Any], dict[Any, Any]] = {}  # by the kernel's Python function


def _refuse_to_guess(*_: Any, **__: Any) -> None:
    """PyTorch would take every tensor to be written, and then gets a cache's views wrong."""
    import triton

    raise UnsupportedError(
        f"torch {torch.__version__} cannot analyse a kernel of Triton {triton.__version__}; "
        "for a standalone package, install the Triton that your PyTorch requires"
    )


def _remembering(analyse: Callable[..., Any], log: Any) -> Callable[..., Any]:
    from unittest import mock

    def kind_of(x: Any) -> Any:
        return x if type(x) is int else (type(x), getattr(x, "dtype", None))

    def remembered(kernel: Any, arguments: dict[str, Any], *others: Any) -> Any:
        # A launch with options has its kernel wrapped in an autotuner.
        if (known := _analyses.get(getattr(kernel, "base_fn", kernel.fn))) is None:
            return analyse(kernel, arguments, *others)
        if (key := tuple((name, kind_of(x)) for name, x in arguments.items())) not in known:
            with mock.patch.object(log, "warning", _refuse_to_guess):  # its only sign of failure
                known[key] = analyse(kernel, arguments, *others)
        return copy.deepcopy(known[key])

    return remembered

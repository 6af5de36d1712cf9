"""Twins of our operators that a compiler expands, where it would only call the originals.

A twin is one node in an exported program, and runs its original there. When Inductor traces
through it, it makes the plan that the `triton` or `torch` back end would, for symbolic sizes.
"""

import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from heedful import _dispatch
from heedful._export.sizes import keeping_sizes_dynamic
from heedful._ops import attention_ops, cache_ops, flops
from heedful._ops.library import as_pair, unflatten
from heedful._runtime.gpu import is_interpreted
from heedful._runtime.shapes import is_symbol, is_traced
from heedful._spec.cache_problem import check_addition, check_cached_call
from heedful._spec.call import Tensors, Variant
from heedful._spec.errors import UnsupportedError
from heedful._spec.kv_source import HELD, TOKENS_AND_PAGES, Addition, Reading, Store
from heedful._spec.masks import compact_mask
from heedful._spec.problem import Problem, check_call

TWINS: dict[Any, Any] = {}  # by original

_Parameters = dict[str, Any]  # names and types


def _expand_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, (backend, _deterministic) = unflatten(arguments)
    tensors = _ready(tensors, 3)
    problem = check_call(tensors, variant)
    return _laid_out_as(
        attention_ops.attention_fake(*arguments), _serving(problem, backend).plan(problem)(tensors)
    )


def _expand_cached_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, cache = cache_ops.unflatten_call(arguments)
    tensors = _ready(tensors, 1)
    problem = check_cached_call(tensors, variant, cache)
    result = _serving(problem, arguments[-1]).plan(problem)(tensors, cache[0])
    return _laid_out_as(cache_ops.cached_attention_fake(*arguments), result)


def _expand_append(k: Tensor, v: Tensor, *arguments: Any) -> None:
    new, cache = cache_ops.unflatten_addition(arguments)
    new = new._replace(k=_with_static_rows(new.k), v=_with_static_rows(new.v))
    problem = check_addition(k, v, cache, new)
    _serving(problem, arguments[-1]).plan_append(problem, new)(k, v, cache[0], new)


def _serving(problem: Problem, backend: str | None) -> ModuleType:
    for name in ("heads", "kv_heads", "dim", "v_dim"):
        if is_symbol(size := getattr(problem, name)):
            raise UnsupportedError(
                f"a standalone program needs static head counts and dims, found {name} = {size}"
            )
    refusal = _dispatch.BACKENDS["triton"].why_not(problem)
    if backend is None:
        backend = "torch" if refusal or is_interpreted(problem) else "triton"
    serving = _dispatch.BACKENDS["torch" if problem.is_empty else backend]
    if refusal := serving.why_not(problem):
        raise UnsupportedError(f"back end {backend} {refusal}")
    return serving


def _ready(tensors: Tensors, copyable: int) -> Tensors:
    mask = None if tensors.mask is None else compact_mask(tensors.mask)
    inputs = map(_with_static_rows, tensors[:copyable])
    return Tensors(*inputs, *tensors[copyable:])._replace(mask=mask)


def _with_static_rows(x: Any) -> Any:
    """Some kernels are compiled for the distance between tokens."""
    if x.dim() == 4 and is_symbol(x.stride(2)):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def _laid_out_as(
    promised: tuple[Tensor, Tensor], result: tuple[Tensor, Tensor | None]
) -> tuple[Tensor, Tensor]:
    out, lse = as_pair(result)
    return out if out.stride() == promised[0].stride() else promised[0].copy_(out), lse


def _define_twin(
    original: Any, expand: Callable[..., Any], fake: Callable[..., Any], parameters: _Parameters,
    mutated: Sequence[str] = (),
) -> None:  # fmt: skip
    def body(*arguments: Any) -> Any:
        if not is_traced(arguments[0]):
            return original(*arguments)
        with keeping_sizes_dynamic(arguments):
            return expand(*arguments)

    # `triton_op` reads its schema from the signature.
    body.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
            for name, kind in parameters.items()
        ],
        return_annotation=None if mutated else tuple[Tensor, Tensor],
    )
    name = f"standalone_{original._opname}"
    twin: Any = torch.library.triton_op(f"heedful::{name}", body, mutates_args=mutated)
    twin.register_fake(fake)
    TWINS[original] = getattr(torch.ops.heedful, name).default


_CALL = Tensors.__annotations__ | Variant.__annotations__
_CACHE = Store.__annotations__ | Reading.__annotations__
_BACKEND = {"backend": str | None}
_ADDITION = {
    **dict.fromkeys(("k", "v", "new_k", "new_v"), Tensor),
    **dict.fromkeys(Addition._fields[2:TOKENS_AND_PAGES], Tensor | None),
}

_define_twin(
    torch.ops.heedful.attention.default,
    _expand_attention,
    attention_ops.attention_fake,
    _CALL | _BACKEND | {"deterministic": bool},
)
_define_twin(
    torch.ops.heedful.cached_attention.default,
    _expand_cached_attention,
    cache_ops.cached_attention_fake,
    _CALL | _CACHE | _BACKEND,
)
_define_twin(
    torch.ops.heedful.append.default,
    _expand_append,
    lambda *arguments: None,
    _ADDITION | _CACHE | _BACKEND,
    mutated=("k", "v", "free_count", *HELD),
)
flops.count(torch.ops.heedful.standalone_attention, flops.forward)
flops.count(torch.ops.heedful.standalone_cached_attention, flops.cached)

"""Traced forms of our operators that a compiler expands, where it would only call the originals.

A traced op is one node in an exported program, and runs its original there. When Inductor traces
through it, it makes the plan that the `triton` or `torch` back end would, for symbolic sizes.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heedful._backends.base import Backend
from heedful._dispatch.choice import BACKENDS
from heedful._export.sizes import keeping_sizes_dynamic
from heedful._ops import attention_ops, cache_ops, flops
from heedful._ops.library import as_pair, unflatten
from heedful._runtime.gpu import is_interpreted
from heedful._runtime.shapes import is_symbol, is_traced
from heedful._spec import torch_private as private
from heedful._spec.cache_problem import check_addition, check_cached_call
from heedful._spec.errors import UnsupportedError
from heedful._spec.kv_source import Reading, Store
from heedful._spec.masks import compact_mask
from heedful._spec.options import Tensors, Variant
from heedful._spec.problem import Problem, check_call

_Parameters = dict[str, Any]  # names and types


def _expand_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, backend, _deterministic = unflatten(arguments, Tensors, Variant)
    tensors = _ready(tensors, ("q", "k", "v"))
    problem = check_call(tensors, variant)
    result = _serving(problem, backend).plan(problem)(tensors)
    return _laid_out_as(attention_ops.attention_fake(*arguments), result)


def _expand_cached_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, variant, *cache, backend = unflatten(arguments, Tensors, Variant, Store, Reading)
    (store, reading), tensors = cache, _ready(tensors, ("q",))
    problem = check_cached_call(tensors, variant, (store, reading))
    result = _serving(problem, backend).plan(problem)(tensors, store)
    return _laid_out_as(cache_ops.cached_attention_fake(*arguments), result)


def _expand_append(*arguments: Any) -> None:
    k, v, cache, new, backend = cache_ops.unflatten_append(arguments)
    new = new._replace(k=_with_static_rows(new.k), v=_with_static_rows(new.v))
    problem = check_addition(k, v, cache, new)
    _serving(problem, backend).plan_append(problem, new)(k, v, problem.store, new)


def _serving(problem: Problem, backend: str | None) -> Backend:
    for name in ("heads", "kv_heads", "dim", "v_dim"):
        if is_symbol(size := getattr(problem, name)):
            raise UnsupportedError(
                f"a standalone program needs static head counts and dims, found {name} = {size}"
            )
    refusal = BACKENDS["triton"].why_not(problem)
    if backend is None:
        backend = "torch" if refusal or is_interpreted(problem) else "triton"
    serving = BACKENDS["torch" if problem.is_empty else backend]
    if refusal := serving.why_not(problem):
        raise UnsupportedError(f"back end {backend} {refusal}")
    return serving


def _ready(tensors: Tensors, copyable: Sequence[str]) -> Tensors:
    mask = None if tensors.mask is None else compact_mask(tensors.mask)
    return tensors._replace(
        mask=mask, **{x: _with_static_rows(getattr(tensors, x)) for x in copyable}
    )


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


def _nothing(*arguments: Any) -> None:
    pass


def _expand_appended(*arguments: Any) -> list[Tensor]:
    return _on_copies(_APPEND_BODY, *arguments)


def _on_copies(append: Callable[..., None], *arguments: Any) -> list[Tensor]:
    """Append to copies of the cache's tensors. Inductor writes in place again where it can."""
    given = dict(zip(APPEND_PARAMETERS, arguments, strict=True))
    copies = {name: given[name].clone() for name in written_by_append(given)}
    append(*(given | copies).values())
    return list(copies.values())


def written_by_append(given: dict[str, Any]) -> list[str]:
    """The names of the arguments that an append changes, in the order of `APPENDED`'s results."""
    return [name for name in cache_ops.WRITTEN if given[name] is not None]


def _functionalize_append(mode: Any, op: Any, types: Any, arguments: Any, _: Any) -> None:
    """PyTorch's own rule for export wraps the operator in a node that Inductor cannot expand."""
    with mode:
        if private.keeps_triton_ops_whole():
            given = dict(zip(APPEND_PARAMETERS, arguments, strict=True))
            for name, value in zip(written_by_append(given), APPENDED(*arguments), strict=True):
                given[name].copy_(value)
        else:
            _APPEND_BODY(*arguments)


def _body(original: Any, expand: Callable[..., Any]) -> Callable[..., Any]:
    def body(*arguments: Any) -> Any:
        if not is_traced(arguments[0]):
            return original(*arguments)
        with keeping_sizes_dynamic(arguments):
            return expand(*arguments)

    return body


def _define(
    name: str, body: Any, fake: Callable[..., Any], parameters: _Parameters, returns: Any,
    mutated: Sequence[str] = (),
) -> Any:  # fmt: skip
    # `triton_op` reads its schema from the signature.
    body.__signature__ = inspect.Signature(
        [
            inspect.Parameter(parameter, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
            for parameter, kind in parameters.items()
        ],
        return_annotation=returns,
    )
    traced: Any = torch.library.triton_op(f"heedful::{name}", body, mutates_args=mutated)
    traced.register_fake(fake)
    return traced


_CALL = Tensors.__annotations__ | Variant.__annotations__
_CACHE = Store.__annotations__ | Reading.__annotations__
_BACKEND = {"backend": str | None}
APPEND_PARAMETERS = cache_ops.APPENDED | _CACHE | _BACKEND
_APPEND_BODY = _body(cache_ops.APPEND, _expand_append)

_define(
    "standalone_attention",
    _body(attention_ops.ATTENTION, _expand_attention),
    attention_ops.attention_fake,
    _CALL | _BACKEND | {"deterministic": bool},
    tuple[Tensor, Tensor],
)
_define(
    "standalone_cached_attention",
    _body(cache_ops.CACHED_ATTENTION, _expand_cached_attention),
    cache_ops.cached_attention_fake,
    _CALL | _CACHE | _BACKEND,
    tuple[Tensor, Tensor],
)
_define(
    "standalone_append", _APPEND_BODY, _nothing, APPEND_PARAMETERS, None, cache_ops.WRITTEN
).register_torch_dispatch(private.FunctionalMode, _functionalize_append)
_define(
    "standalone_appended",
    _expand_appended,
    functools.partial(_on_copies, _nothing),
    APPEND_PARAMETERS,
    list[Tensor],
)

_OPS = torch.ops.heedful
# By original.
TRACED_OPS = {
    attention_ops.ATTENTION: _OPS.standalone_attention.default,
    cache_ops.CACHED_ATTENTION: _OPS.standalone_cached_attention.default,
    cache_ops.APPEND: _OPS.standalone_append.default,
}
# The append of a functional program, which returns the tensors that it would change.
APPENDED = _OPS.standalone_appended.default
flops.count(_OPS.standalone_attention, flops.forward)
flops.count(_OPS.standalone_cached_attention, flops.cached)

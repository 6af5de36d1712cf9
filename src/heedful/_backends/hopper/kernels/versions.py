"""Names that differ between Triton 3.6 and later releases."""

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language import core

# New names first: Triton 3.9 keeps the old ones as stubs that raise.
aggregate = getattr(gluon, "aggregate", None) or core._aggregate
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@builtin
def _add_through_builder(descriptor, coordinates, source, _semantic=None):
    """Before 3.8, Gluon can make this instruction but has no name for it."""
    values = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, values, source.handle)


tma_add = getattr(tma, "async_atomic_add", _add_through_builder)

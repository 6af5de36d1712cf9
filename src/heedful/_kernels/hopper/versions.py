"""Names that differ between Triton 3.6 and later releases."""

from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language import core

# New names first: Triton 3.9 keeps the old ones as stubs that raise.
aggregate = getattr(gluon, "aggregate", None) or core._aggregate
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

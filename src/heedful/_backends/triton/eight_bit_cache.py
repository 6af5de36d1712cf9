"""The launches that turn queries and a cache into the codes of 8-bit products."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from heedful._backends.common import layouts
from heedful._backends.common.kv_source import SOURCE, Form, describe_source
from heedful._backends.common.records import TilingScalars
from heedful._backends.common.resizing import Extent
from heedful._backends.common.tiling import EXTRAS
from heedful._backends.triton.eight_bit import CODES, DTYPES, WARPS, Codes, Shapes
from heedful._runtime.launcher import Kernel, Launch, Operand
from heedful._spec.kv_source import Store
from heedful._spec.options import Tensors
from heedful._spec.problem import Problem


@dataclass(frozen=True)
class Forms:
    keys: Form
    values: Form
    page: int | None
    stored_values: bool  # whether their own codes are the operands


def plan(
    problem: Problem, constants: dict[str, Any], extent: Extent, tiling: TilingScalars,
    q_strides: Any,
) -> Callable[[Tensors, Any, Store], Codes]:  # fmt: skip
    """The function takes the forward kernel's `extras` too."""
    source, shapes = describe_source(problem), Shapes(problem, constants["BLOCK_V"])
    by_rows, key_tiles = shapes.by_rows(extent), shapes.by_keys(extent).order.tiles
    arguments = constants | {
        "scalars": source.scalars,
        "tiling": tiling,
        "by_rows": by_rows,
        "key_tiles": key_tiles,
        "q_strides": q_strides,
        "FORMS": Forms(source.keys, source.values, source.page, shapes.stored_values is not None),
        "BLOCK_D": shapes.width,
        "OVERLAPS": layouts.overlaps_launches(problem),
    }
    programs = problem.batch * problem.kv_heads, key_tiles + by_rows.order.tiles
    options = shapes.finding_options, layouts.launch_options(problem, WARPS)
    find, round_all = (
        Launch(kernel, problem.device, count, arguments, own)
        for kernel, count, own in zip(_kernels(), programs, options, strict=True)
    )
    allocate = shapes.allocator(extent)

    def run(tensors: Tensors, extras: Any, store: Store) -> Codes:
        codes = allocate(tensors.q)
        if shapes.stored_keys is None:
            find(*tensors.qkv, store, codes, extras)
        round_all(*tensors.qkv, store, codes, extras)
        return codes

    return run


@functools.cache
def _kernels() -> tuple[Kernel, Kernel]:
    from heedful._backends.triton.kernels.eight_bit_cache import find_cache_frames, round_cache

    operands = {"q": Operand(DTYPES, (4,)), **SOURCE, "codes": CODES, "extras": EXTRAS}
    return Kernel(find_cache_frames, operands), Kernel(round_cache, operands)

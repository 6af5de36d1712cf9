"""WGSL shaders, as Jinja templates, and the records that they share with the host.

Templates unroll whatever indexes a register: wgpu adds a counter to every loop, so a driver cannot
be relied on to do it.
"""

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

EXACT_KEYS = 16  # as in `_cache/centres.py`
OCTET = 8  # the values of a row that an invocation loads at a time
STORAGES = ("buffer", "texture")
DTYPES = {"float32": 4, "float16": 2, "bfloat16": 2}  # with their sizes
CODES = {"int8": 2, "fp8": 2, "int4": 1}  # with the words of an octet
# Every way to hold a call: the storage of its queries and of its cache, its dtype, and its codes.
COMBINATIONS = tuple(itertools.product(STORAGES, STORAGES, DTYPES, (None, *CODES)))
TEXEL_FORMATS = {1: "r32uint", 2: "rg32uint", 4: "rgba32uint"}  # by words


@dataclass(frozen=True)
class RowLayout:
    """A row is a run of texels: its values, or its codes and then each group's scale and shift."""

    storage: str
    dtype: str  # of the values, or of the scales
    dim: int
    code: str | None = None
    codes: int = 0  # how many, padding included
    groups: int = 0

    @functools.cached_property
    def octets(self) -> int:
        return -(-self.dim // OCTET)

    @functools.cached_property
    def vectors(self) -> int:
        return 2 * self.octets

    @functools.cached_property
    def texel_words(self) -> int:
        return 4 if self.code is None else CODES[self.code]

    @functools.cached_property
    def texel_format(self) -> str:
        return TEXEL_FORMATS[self.texel_words]

    @functools.cached_property
    def body_texels(self) -> int:
        if self.code is None:
            return self.octets * DTYPES[self.dtype] // 2
        return -(-self.codes // OCTET)

    @functools.cached_property
    def pair_texels(self) -> int:
        return -(-DTYPES[self.dtype] // (2 * self.texel_words))

    @functools.cached_property
    def texels(self) -> int:
        return self.body_texels + self.groups * self.pair_texels

    @functools.cached_property
    def nbytes(self) -> int:
        return 4 * self.texel_words * self.texels


class Layouts(NamedTuple):
    queries: RowLayout
    keys: RowLayout
    values: RowLayout


class Params(NamedTuple):
    """Of an attention. A seq_head is one KV head of one sequence; `*_at` count input words."""

    first_workgroup: int
    seq_heads: int
    kv_heads: int
    group: int
    tokens: int
    tiles: int  # of a seq_head's rows, which are its group's heads for each token in turn
    parts: int  # of a tile's keys
    part_blocks: int  # the blocks of keys in a part
    merges: int  # whether the parts go to the merge shader
    first_seq_head: int  # in the slab
    capacity: int
    fold: int  # a line of a texture holds 2^fold rows
    query_fold: int
    left: int
    right: int
    scale: float
    softcap: float  # or 0
    minus_infinity: float  # WGSL has no way to write it
    sequences_at: int
    queries_at: int
    centres_at: int  # of quantized keys: each seq_head's entries, as rows like the queries
    alibi_at: int  # this and the next three are 0 where the option is absent
    sinks_at: int
    documents_at: int
    mask_at: int
    mask_is_boolean: int
    mask_item_stride: int
    mask_head_stride: int
    mask_token_stride: int
    mask_key_stride: int
    longest: int  # of the sequences' keys
    vectors: int  # of a row of the output


class WriteParams(NamedTuple):
    seq_heads: int
    kv_heads: int
    tokens: int
    capacity: int
    fold: int
    places_at: int  # for each sequence, its first new slot and how many tokens it takes
    keys_at: int
    values_at: int


class Seqlens(NamedTuple):
    """A sequence's queries and keys."""

    length: int
    queries: int  # how many are real
    position: int  # of the first query
    prefix: int
    start: int  # the slot of key 0


def render(shader: str, **values: Any) -> str:
    return str(_environment().get_template(f"{shader}.wgsl").render(values))


def all_sources() -> str:
    return "".join(x.read_text("utf-8") for x in sorted(Path(__file__).parent.glob("*.wgsl")))


def _declare(record: type) -> str:
    types = {int: "i32", float: "f32"}
    fields = ", ".join(f"{name}: {types[kind]}" for name, kind in record.__annotations__.items())
    return f"struct {record.__name__} {{ {fields} }}"


@functools.cache
def _environment() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        line_statement_prefix="#",
    )
    environment.globals.update(declare=_declare, EXACT_KEYS=EXACT_KEYS)
    environment.globals.update(Params=Params, WriteParams=WriteParams, Seqlens=Seqlens)
    return environment

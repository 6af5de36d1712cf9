"""The named records that the host hands to kernels. What a call does not use is None.

A record of tensors is declared with an `Operand` in each field, and a launch is then given any
tuple in that order.
"""

from typing import Any, NamedTuple


class Sizes(NamedTuple):
    batch: int
    heads: int
    group: int  # heads for each KV head
    q_len: int  # all tokens, if packed
    k_len: int


class Segment(NamedTuple):
    """The steps of each tile's walk that one launch takes."""

    first_step: int
    most_steps: int


class Order(NamedTuple):
    """How tiles are numbered."""

    tile_rows: int
    row_tiles: int
    band: int  # heads whose tiles run together
    tiles: int
    segment: Segment | None


class Strides(NamedTuple):
    batch: int
    head: int
    token: int
    dim: int | None = None  # None for 1


class RowStrides(NamedTuple):
    """Of a tensor with one entry for each query row."""

    batch: int
    head: int
    token: int
    plane: int | None  # from `lse` to the other statistics


class MaskStrides(NamedTuple):
    batch: int
    head: int
    row: int
    key: int | None = None  # None for 1


class ScoreAxes(NamedTuple):
    """A number for each axis of the scores."""

    batch: int
    head: int
    row: int
    key: int


class MaskSizes(NamedTuple):
    """Of a dense mask, or of its transpose."""

    heads: int
    height: int
    length: int


class Side(NamedTuple):
    """The queries or the keys of packed sequences."""

    tokens: int
    longest: int  # that a sound sequence can be


class RowSizes(NamedTuple):
    """For the kernels that pass over rows. Packed tokens count as one long sequence."""

    heads: int
    length: int
    all_rows: int  # which is the stride between the statistics' planes


class MaskTensors(NamedTuple):
    dense: Any
    summary: Any
    prefixes: Any
    document_starts: Any
    document_stops: Any
    # Only split-K and the backward pass by tokens have these.
    indices: Any = None
    tree: Any = None
    depths: Any = None


class MaskScalars(NamedTuple):
    left: int
    right: int
    top_left: int
    prefix: int | None
    prefix_stride: int | None
    documents_stride: int | None
    dense_strides: MaskStrides | None
    summary_strides: MaskStrides | None
    index_strides: MaskStrides | None = None
    chosen: int | None = None  # indices of a row
    tree_size: int | None = None


class ScoreTensors(NamedTuple):
    alibi: Any
    sinks: Any
    seed: Any
    tables: Any
    lookups: Any


class ModScalars(NamedTuple):
    """The numbers that the users' functions take."""

    scale: float  # from a capped product to the score function's argument
    integers: tuple[int, ...]
    floats: tuple[float, ...]
    divisors: tuple[tuple[int, int, int], ...]  # the reciprocals of some of the integers


class ScoreScalars(NamedTuple):
    """score = softmax_scale * (rescale * tanh(tanh_scale * product) + mask) - slope * distance"""

    softmax_scale: float
    tanh_scale: float | None
    rescale: float | None
    alibi_stride: int | None
    dropout_threshold: int | None
    dropout_boost: float | None
    mods: ModScalars | None


class Extras(NamedTuple):
    """The tensors of a call's options."""

    mask: MaskTensors
    scoring: ScoreTensors
    cu_seqlens_q: Any
    cu_seqlens_k: Any


class TilingScalars(NamedTuple):
    sizes: Sizes
    order: Order
    mask: MaskScalars
    scoring: ScoreScalars
    lse_strides: RowStrides | None

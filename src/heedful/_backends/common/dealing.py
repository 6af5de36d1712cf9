"""The host's half of `kernels.splits`: how many programs a split-K launch has, and their shares."""

from dataclasses import dataclass
from typing import NamedTuple

from heedful._backends.common.kv_source import cache_of
from heedful._backends.common.segments import LONGEST_CHAIN
from heedful._runtime.choosing import AmdKnobs
from heedful._runtime.gpu import MAX_LENGTH, gpu_of
from heedful._runtime.shapes import cdiv, is_symbol, larger, smaller, surely
from heedful._spec.kv_source import Reading
from heedful._spec.problem import Problem

GRAIN = 16  # as in `kernels/splits.py`
EVEN_FILL = 0.8  # the least share of the GPU that equal splits must fill; as in `kernels/splits.py`
MOST_SETTLED = 16  # splits: so many merge in one step


@dataclass(frozen=True)
class Shape(AmdKnobs):
    """The choices that decide speed."""

    block_m: int
    block_n: int
    warps: int
    stages: int
    resident: int  # programs on each processor
    merge_rows: int = 4
    merge_parts: int = 16


class Dealing(NamedTuple):
    """With both counts of splits, short tiles leave some of theirs unused."""

    splits: int  # of every tile; 0 leaves it to the device
    even_splits: int  # the most splits of a tile in an even batch; 0 if programs are too few
    reach: int  # the most keys that a tile reads
    merge_cost: float  # of one split, in steps


def deal(
    problem: Problem, reading: Reading, shape: Shape, all_tiles: int, rows: int, team: int = 1
) -> tuple[int, int, Dealing]:
    """The numbers of programs and of slots for their splits, and how they share the keys.

    A `team` of programs, which takes the same keys, counts as one.
    """
    many_tiles = not surely(all_tiles == problem.batch * problem.kv_heads)
    room = gpu_of(problem).processors * shape.resident // team
    steps = (2 * room if is_symbol(all_tiles) else all_tiles) * (problem.k_len // GRAIN + GRAIN)
    if reading.splits:
        splits = reading.splits
    elif problem.variant.invariant:
        splits = 1
    else:
        # The GPU's own scheduler balances many tiles, whatever each one sees.
        splits = int((many_tiles and surely(all_tiles >= 2 * room)) or surely(steps >= 2**30))
        if splits and problem.dtype.itemsize == 2 and not is_symbol(problem.k_len):
            splits = cdiv(problem.k_len, LONGEST_CHAIN[problem.dtype])
    if splits:
        slots = all_tiles * splits if splits > 1 or reading.keeps_parts else 1
        return all_tiles * splits, slots, Dealing(splits, 0, 0, 0.0)

    even_splits, reach, merge_cost = room // all_tiles, reach_of(problem), rows / GRAIN
    if is_symbol(all_tiles):
        # The choice of one program for each tile, as arithmetic that the program does as it runs.
        splits = smaller(all_tiles // (2 * room), 1)
        programs = larger(room, splits * all_tiles)
        return programs, 2 * room, Dealing(splits, even_splits, reach, merge_cost)

    # Leaving a little room unused costs less than programs that straddle two equal tiles.
    whole_tiles = cdiv(all_tiles, room)
    fewer = cdiv(all_tiles, whole_tiles)
    divides = not even_splits and all_tiles % whole_tiles == 0 and fewer >= EVEN_FILL * room
    programs = fewer if divides else room
    return programs, 2 * programs, Dealing(0, even_splits, reach, merge_cost)


def settle(problem: Problem, programs: int, dealing: Dealing, all_tiles: int) -> Dealing:
    """Where the batch is surely even, a program can find its tile before it has read a length."""
    store, splits = cache_of(problem)[0], dealing.even_splits
    is_even = problem.batch == 1 or (store.lengths is None and store.starts is None)
    fits = splits <= MOST_SETTLED and splits * all_tiles >= EVEN_FILL * programs
    return dealing._replace(splits=splits) if is_even and fits else dealing


def deal_step(
    problem: Problem, shape: Shape, row_tiles: int, rows: int, team: int = 1
) -> tuple[int, int, Dealing]:
    """As `deal`. Only the device knows each sequence's tiles, so this goes by their most."""
    most_tiles = problem.kv_heads * (row_tiles + smaller(problem.batch, problem.tensors.q.shape[2]))
    if problem.variant.invariant:
        return most_tiles, 1, Dealing(1, 0, 0, 0.0)
    # A tile's cost is only an estimate, so it may be capped to keep the sum within 32 bits.
    reach = smaller(reach_of(problem), 2**30 // most_tiles * GRAIN)
    programs = gpu_of(problem).processors * shape.resident // team
    return programs, 2 * programs, Dealing(0, 0, reach, rows / GRAIN)


def reach_of(problem: Problem) -> int:
    if (indices := problem.tensors.indices) is not None:
        return smaller(indices.shape[3] * problem.variant.index_block, MAX_LENGTH)
    left, prefixes = problem.variant.left, (problem.variant.shared_prefix, problem.tensors.prefix)
    if left is None or any(x is not None for x in prefixes):
        return MAX_LENGTH
    return min(left + problem.q_len + GRAIN, MAX_LENGTH)

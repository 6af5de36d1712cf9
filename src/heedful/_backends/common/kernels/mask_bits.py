"""A mask function's results for one tile, as bits.

Each held token has a word for each *lane*. The walked tokens are dealt to the lanes in pairs, as
NVIDIA's tensor cores deal a row's scores to four threads, so a thread needs only its own word.
"""

import triton
import triton.language as tl

from heedful._backends.common.kernels.gradients import rows_first
from heedful._backends.common.kernels.mods import places_of

LANES = tl.constexpr(4)


@triton.jit
def ask_mask(
    scoring, sequence, mask, head, held, lanes, start, corners,
    BLOCK_N: tl.constexpr, PIECES: tl.constexpr, BY_KEYS: tl.constexpr, FUNCTION: tl.constexpr,
):  # fmt: skip
    """The bits of hidden scores, those of unsound ones, and those that were asked about.

    Each word may come in `PIECES`, which then lie side by side in `lanes`. This is a loop so that
    a long function compiles quickly, and takes few registers.
    """
    BITS: tl.constexpr = BLOCK_N // lanes.shape[0]
    natural, held = rows_first(sequence, BY_KEYS), tl.minimum(held, sequence.q_len - 1)
    hidden = held[:, None] * 0 + lanes[None, :] * 0
    unsound, asked = hidden, lanes[None, :] * 0
    for turn in range(tl.minimum(sequence.k_len - start, BITS)):
        place = lanes % PIECES * BITS + turn
        walked = start + 2 * ((place >> 1) * (lanes.shape[0] // PIECES) + lanes // PIECES)
        walked = tl.minimum(walked + (place & 1), sequence.k_len - 1)
        places = places_of(natural, mask, head, held, walked, BY_KEYS)
        kept, sound = FUNCTION(scoring, places, corners)
        bit = (1 << place)[None, :]
        hidden = tl.where(kept, hidden, hidden | bit)
        unsound = tl.where(sound, unsound, unsound | bit)
        asked |= bit
    return hidden, unsound, asked

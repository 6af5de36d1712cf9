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
    BLOCK_N: tl.constexpr, BY_KEYS: tl.constexpr, FUNCTION: tl.constexpr,
):  # fmt: skip
    """The bits of hidden scores, those of unsound ones, and those that were asked about.

    It is a loop so that a long function compiles quickly, and takes few registers.
    """
    natural, STEP = rows_first(sequence, BY_KEYS), 2 * lanes.shape[0]
    held = tl.minimum(held, sequence.q_len - 1)
    hidden = held[:, None] * 0 + lanes[None, :] * 0
    unsound, asked = hidden, start * 0
    for place in range(2 * tl.cdiv(tl.minimum(sequence.k_len - start, BLOCK_N), STEP)):
        first = start + (place >> 1) * STEP + (place & 1)
        walked = tl.minimum(first + 2 * lanes, sequence.k_len - 1)
        places = places_of(natural, mask, head, held, walked, BY_KEYS)
        kept, sound = FUNCTION(scoring, places, corners)
        hidden = tl.where(kept, hidden, hidden | (1 << place))
        unsound = tl.where(sound, unsound, unsound | (1 << place))
        asked |= 1 << place
    return hidden, unsound, asked

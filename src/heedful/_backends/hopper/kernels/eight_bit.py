"""Attention forward on Hopper with 8-bit products, over the codes that `eight_bit_codes` leaves.

The warps have the roles that they have in `forward`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from heedful._backends.common.kernels.scores import Scoring
from heedful._backends.common.kernels.visibility import Mask
from heedful._backends.hopper.kernels.attend import Outputs
from heedful._backends.hopper.kernels.eight_bit_attend import attend_codes
from heedful._backends.hopper.kernels.eight_bit_feed import load_codes, make_feed
from heedful._backends.hopper.kernels.schedule import Queue, schedule_tiles
from heedful._backends.triton.kernels.eight_bit_codes import BLOCK


@gluon.jit
def hopper_eight_bit(
    q, k, v, out, counter, lse, extras, codes,
    tiling, out_strides, counting, cache, CONFIG: gl.constexpr,
):  # fmt: skip
    """`v` has codes too, or else the values as they were given."""
    feed = make_feed(q, k, v, CONFIG)
    fence_async_shared()  # TMA must see the barriers initialised

    mask, scoring = Mask(*extras.mask, *tiling.mask), Scoring(*extras.scoring, *tiling.scoring)
    boundaries = extras.cu_seqlens_q, extras.cu_seqlens_k
    sizes = tiling.sizes
    queue = Queue(counter, counting, sizes, tiling.order, *boundaries, cache, None)
    outputs = Outputs(out, None, out_strides, lse, tiling.lse_strides)
    # The last list shares out the registers. The first partition gets what is left.
    if CONFIG.warpgroups == 2:
        gl.warp_specialize(
            [
                (attend_codes, (feed, codes, sizes, mask, scoring, outputs, 0, CONFIG)),
                (attend_codes, (feed, codes, sizes, mask, scoring, outputs, 1, CONFIG)),
                (load_codes, (feed, codes, sizes, mask, q, k, v, CONFIG)),
                (schedule_tiles, (feed.mailbox, queue, mask, BLOCK, False)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (attend_codes, (feed, codes, sizes, mask, scoring, outputs, 0, CONFIG)),
                (attend_codes, (feed, codes, sizes, mask, scoring, outputs, 1, CONFIG)),
                (attend_codes, (feed, codes, sizes, mask, scoring, outputs, 2, CONFIG)),
                (load_codes, (feed, codes, sizes, mask, q, k, v, CONFIG)),
                (schedule_tiles, (feed.mailbox, queue, mask, BLOCK, False)),
            ],
            [4, 4, 1, 1],
            [160, 160, 32, 32],
        )

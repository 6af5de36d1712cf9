"""How a dense mask reaches the warpgroups without their waiting for memory.

TMA brings each warpgroup its own tile of a bias. A key mask is so small that they read it
themselves, from a cache that the loader has warmed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from heedful._backends.common.kernels.dense_mask import apply_mask, key_mask_at
from heedful._backends.common.kernels.overlap import prefetch


@gluon.jit
def load_bias(ring, item, bias, corner, block):
    """A block that does not read the mask still takes its turn in the ring."""
    if block.reads_mask:
        ring.load(item, bias, corner)
    else:
        ring.publish(ring.claim(item))


@gluon.jit
def add_bias(scores, ring, item, block, TRANSPOSED: gl.constexpr):
    tile = ring.wait(item)
    if block.reads_mask:
        if TRANSPOSED:
            scores = apply_mask(scores, tile.permute((1, 0)).load(scores.type.layout))
        else:
            scores = apply_mask(scores, tile.load(scores.type.layout))
        # The loads queue behind the tensor cores', and no barrier keeps TMA from overtaking them.
        fence_async_shared()
    ring.release(item)
    return scores


@gluon.jit
def prefetch_key_mask(mask, work, block, N: gl.constexpr):
    if mask.dense is not None:
        if mask.dense_strides.row is None:
            if block.reads_mask:
                lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
                keys = gl.minimum(lanes * (N // 32), work.sequence.k_len - 1 - block.start)
                prefetch(key_mask_at(mask, work.sequence, work.head, block.start, keys), "L1")

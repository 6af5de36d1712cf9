"""A pass by keys whose dK and dV each fill a warpgroup's registers.

Both warpgroups hold the same 64 keys. One computes the weights and sums dV. It relays the weights,
in float32, to the other, which sums dK. That makes four products where two passes take five.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from heedful._backends.hopper.kernels.ring import Ring, make_barriers, place
from heedful._backends.hopper.kernels.warpgroup import ROWS


@gluon.constexpr_function
def role(config, part):
    """A warpgroup's configuration: that of a pass for dV alone, or for dK alone."""
    import dataclasses

    if not config.relays:
        return config
    early = {"d_weights_early": False, "sums_v_early": True}
    return dataclasses.replace(config, needs_d_scores=part == 1, sums_v=part == 0, **early)


@gluon.jit
def make_relay(N: gl.constexpr):
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    buffers = gl.allocate_shared_memory(gl.float32, [1, ROWS * N], layout)
    return Ring(buffers, make_barriers(1, 1, 1), make_barriers(1, 1, 1))


@gluon.jit
def give_weights(relay, item, weights):
    slot = relay.claim(item)
    relay.buffers.index(slot).store(by_thread(weights))
    relay.publish(slot)


@gluon.jit
def take_weights(relay, item, like):
    slot, lap = place(item, relay.filled.shape[0])
    mbarrier.wait(relay.filled.index(slot), lap)
    flat = relay.buffers.index(slot).load(by_thread(like).type.layout)
    relay.release(item)
    return from_threads(flat, like)


@gluon.jit
def from_threads(flat, like):
    """The inverse of `by_thread`. Neither moves any data."""
    N: gl.constexpr = like.shape[1]
    tile = flat.reshape([N // 8, 4, 8, 4, 2, 2]).permute(1, 4, 2, 0, 3, 5).reshape([ROWS, N])
    return gl.convert_layout(tile, like.type.layout, assert_trivial=True)


@gluon.jit
def by_thread(tile):
    """Flat, with four of a thread's entries together and the threads in order: no conflicts."""
    N: gl.constexpr = tile.shape[1]
    return tile.reshape([4, 2, 8, N // 8, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([ROWS * N])

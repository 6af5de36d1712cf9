"""A pass by keys whose dK and dV each fill a warpgroup's registers.

Both warpgroups hold the same 64 keys. One computes the weights and sums dV. It relays the weights,
in float32, to the other, which sums dK. That makes four products where two passes take five.
The two take turns at the buffer, by the barriers that other passes use for their arithmetic.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.hopper.kernels.warpgroup import ROWS, await_turn, pass_turn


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
    return gl.allocate_shared_memory(gl.float32, [ROWS * N], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def give_weights(relay, weights):
    await_turn(0)
    relay.store(by_thread(weights))
    pass_turn(0, gl.to_tensor(2))


@gluon.jit
def take_weights(relay, like):
    await_turn(1)
    flat = relay.load(by_thread(like).type.layout)
    pass_turn(1, gl.to_tensor(2))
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

"""Turns at the exponentials, which keep warpgroups from falling into step.

ptxas moves arithmetic across barriers. So here the barriers are tied to the numbers, by tests that
it cannot know will always fail. Each takes the two entries that a thread holds.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from heedful._backends.hopper.kernels.warpgroup import FIRST_TURN_BARRIER


@gluon.jit
def from_now_on(x):
    """`x`, which nothing can use before this point. No square leaves 2 when divided by 4."""
    CODE: gl.constexpr = """{
        .reg .pred never;
        .reg .b32 now;
        mov.u32 now, %clock;
        mul.lo.u32 now, now, now;
        setp.eq.u32 never, now, 2;
        selp.f32 $0, 0f00000000, $2, never;
        selp.f32 $1, 0f00000000, $3, never;
    }"""
    return gl.inline_asm_elementwise(CODE, "=&f,=&f,f,f", [x], gl.float32, False, 2)


@gluon.jit
def pass_turn_after(sums, PART: gl.constexpr, GROUPS: gl.constexpr):
    """Once these sums of weights are known. They never come near 2 ** 127."""
    CODE: gl.constexpr = """{
        .reg .pred never;
        .reg .f32 both;
        .reg .b32 id;
        add.f32 both, $2, $3;
        setp.eq.f32 never, both, 0f7F000000;
        selp.b32 id, 15, $4, never;
        bar.arrive id, 256;
    }"""
    barrier = gl.to_tensor(FIRST_TURN_BARRIER + (PART + 1) % GROUPS)
    gl.inline_asm_elementwise(CODE, "=f,=f,f,f,r,r", [sums, barrier], gl.float32, False, 2)


@gluon.jit
def hold_until(sums):
    """Or ptxas puts off adding them up, and keeps their terms in registers."""
    CODE: gl.constexpr = """{
        .reg .pred never;
        .reg .f32 both;
        add.f32 both, $2, $3;
        setp.eq.f32 never, both, 0f7F000000;
        @never bar.arrive 15, 256;
    }"""
    gl.inline_asm_elementwise(CODE, "=f,=f,f,f", [sums], gl.float32, False, 2)

"""Hiding latency on NVIDIA GPUs: starting while the previous kernel ends, and prefetching."""

import triton
import triton.language as tl


@triton.jit
def wait_for_previous_kernel(OVERLAPS: tl.constexpr):
    """Call this before touching global memory. It also lets the next kernel start."""
    if OVERLAPS:
        CHAIN: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents;"
        tl.inline_asm_elementwise(CHAIN, "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def prefetch(pointers, LEVEL: tl.constexpr):
    PTX: tl.constexpr = "prefetch.global." + LEVEL + " [$1];"
    tl.inline_asm_elementwise(PTX, "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def control_grid(ACTION: tl.constexpr, OVERLAPS: tl.constexpr):
    """One half of `wait_for_previous_kernel`, for a kernel that has work to do between them."""
    if OVERLAPS:
        PTX: tl.constexpr = "griddepcontrol." + ACTION + ";"
        tl.inline_asm_elementwise(PTX, "=r,~{memory}", [], tl.int32, False, 1)

"""The device's half of `_runtime/semaphores.py`."""

import triton
import triton.language as tl


@triton.jit
def arrives_last(semaphore, programs):
    """True in one of so many programs, once all have done their loads and stores up to here."""
    tl.debug_barrier()  # one thread arrives for the whole program
    is_last = tl.atomic_add(semaphore, 1) == programs - 1
    if is_last:
        tl.store(semaphore, 0)
    return is_last

"""Lets racecheck follow the hand-overs of `hopper_latent` and `hopper_blocks`.

There a warpgroup meets at a barrier, and then one of its threads arrives at an mbarrier. That
orders the accesses of all its threads, but racecheck 2026.1 credits only the one that arrived, and
reports the others even in a kernel that does nothing else. So here every thread arrives as well,
in a way that leaves the mbarrier's count as it was. Racecheck then checks each slot and phase,
though not that the kernel's own barrier comes first. An arrival that announces a TMA copy is
treated likewise.
"""

import contextlib
from typing import Any
from unittest import mock

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.language.nvidia.hopper.mbarrier import arrive, expect

from heedful._backends.hopper.kernels.versions import barrier


@gluon.jit
def _arrive_together(target, pred=True):
    if pred:
        async_copy.mbarrier_arrive(target)
        barrier()
        arrive(target)


@gluon.jit
def _expect_together(target, BYTES: gl.constexpr):
    async_copy.mbarrier_arrive(target)
    barrier()
    expect(target, BYTES)


def shown_arrivals() -> contextlib.AbstractContextManager[Any]:
    """For kernels that this process has not yet compiled."""
    return mock.patch.multiple(mbarrier, arrive=_arrive_together, expect=_expect_together)

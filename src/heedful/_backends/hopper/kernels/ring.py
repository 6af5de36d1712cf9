"""Shared-memory buffers that one warp fills and others read, with their barriers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from heedful._backends.hopper.kernels.versions import aggregate, tma_load

PACKED_SPAN = gl.constexpr(2**30)
# Triton 3.9 has renamed these.
_SHARED = gl.shared_memory_descriptor
reinterpret = getattr(_SHARED, "reinterpret", None) or _SHARED._reinterpret
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@aggregate
class Ring:
    """Item n lives in slot n % slots. Writer and readers each count the items that they pass."""

    buffers: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor

    @gluon.constexpr_function
    def __init__(self, buffers, filled, emptied):
        self.buffers = buffers
        self.filled = filled
        self.emptied = emptied

    @gluon.jit
    def slot(self, item):
        slot, _lap = place(item, self.filled.shape[0])
        return slot

    @gluon.jit
    def claim(self, item):
        """Wait until the item's slot is free, and return it."""
        slot, lap = place(item, self.filled.shape[0])
        # A new barrier reports its previous phase as complete, so the first lap does not wait.
        mbarrier.wait(self.emptied.index(slot), lap ^ 1)
        return slot

    @gluon.jit
    def publish(self, slot):
        """For a second writer, which fills buffers of its own that go with the slot."""
        mbarrier.arrive(self.filled.index(slot))

    @gluon.jit
    def load(self, item, descriptor, at):
        """Wait until the item's slot is free, then start a TMA copy into it."""
        slot = self.claim(item)
        mbarrier.expect(self.filled.index(slot), descriptor.block_type.nbytes)
        tma_load(descriptor, at, self.filled.index(slot), self.buffers.index(slot))

    @gluon.jit
    def wait(self, item):
        """Wait until the item has arrived, and return it as a matrix."""
        slot, lap = place(item, self.filled.shape[0])
        mbarrier.wait(self.filled.index(slot), lap)
        return as_matrix(self.buffers.index(slot))

    @gluon.jit
    def release(self, item):
        mbarrier.arrive(self.emptied.index(self.slot(item)))


@gluon.jit
def place(item, SLOTS: gl.constexpr):
    item = item.to(gl.uint32)
    return (item % SLOTS).to(gl.int32), (item // SLOTS & 1).to(gl.int32)


@gluon.jit
def as_matrix(buffer):
    return buffer.reshape([buffer.shape[buffer.rank - 2], buffer.shape[buffer.rank - 1]])


@gluon.jit
def coordinates(descriptor, batch, head, start, length, token, column=0):
    """TMA stops at a sequence's end. `_runtime.descriptors` explains the packed form."""
    if len(descriptor.block_type.shape) == 4:
        return batch, head, token, column
    else:
        return PACKED_SPAN, start + length, head, PACKED_SPAN - length + token, column


@gluon.jit
def rows_at(descriptor, sequence, head, row, column=0):
    start, length = sequence.q_start, sequence.q_len
    return coordinates(descriptor, sequence.batch, head, start, length, row, column)


@gluon.jit
def keys_at(descriptor, sequence, head, key):
    return coordinates(descriptor, sequence.batch, head, sequence.k_start, sequence.k_len, key, 0)


@gluon.jit
def make_ring(
    descriptor, SLOTS: gl.constexpr, readers, MOST_READERS: gl.constexpr, WRITERS: gl.constexpr = 1
):
    buffers, filled = allocate_blocks(descriptor, SLOTS), make_barriers(SLOTS, WRITERS, WRITERS)
    return Ring(buffers, filled, make_barriers(SLOTS, readers, MOST_READERS))


@gluon.jit
def allocate_blocks(descriptor, COUNT: gl.constexpr):
    shape: gl.constexpr = [COUNT] + descriptor.block_type.shape
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def make_barriers(COUNT: gl.constexpr, arrivals, MOST_ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    # `init` takes only a constant.
    for candidate in gl.static_range(1, MOST_ARRIVALS + 1):
        if arrivals == candidate:
            for index in gl.static_range(COUNT):
                mbarrier.init(barriers.index(index), count=candidate)
    return barriers

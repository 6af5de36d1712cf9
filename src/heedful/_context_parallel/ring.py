"""Everything that passes between ranks. Tensors are `[batch, heads, tokens, ...]`."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from heedful._context_parallel.schedule import Layout, Schedule, Stop, indices, overlap, placed

Message = tuple[int, Tensor]  # the other rank, and a contiguous buffer


class Transfer(NamedTuple):
    requests: list[Any]
    sent: list[Tensor]  # kept alive until they have left
    received: list[Tensor]

    def wait(self) -> list[Tensor]:
        while self.requests:
            self.requests.pop(0).wait()
        self.sent.clear()
        return self.received


class Ring:
    """Every rank of the group makes the same calls in the same order."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise ValueError(
                "group: expected a process group, found none; "
                "call torch.distributed.init_process_group first"
            )
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"group: expected one that holds this process, rank {dist.get_rank()}")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group: expected a ProcessGroup or None, found {type(group).__name__}")
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._transports = dict(x.split(":") for x in dist.get_backend_config(group).split(","))

    def check_carries(self, device: torch.device) -> None:
        # gloo lists GPUs for its collectives, but sends only from the CPU.
        carried = [
            kind for kind, name in self._transports.items() if name != "gloo" or kind == "cpu"
        ]
        if device.type not in carried:
            raise ValueError(
                f"q: expected a device that the group can send from, {' or '.join(carried)}, "
                f"found {device}"
            )

    def gather(self, report: Any) -> list[Any]:
        """Every rank's report, as JSON: `all_gather_object` would need NumPy."""
        text = json.dumps(report).encode()
        if self.size == 1:
            return [json.loads(text)]
        # Through the CPU, if the group allows it, this does not wait for a GPU.
        device = "cpu" if "cpu" in self._transports else next(iter(self._transports))
        longest = torch.tensor([len(text)], device=device)
        dist.all_reduce(longest, dist.ReduceOp.MAX, self._group)
        own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8).to(device)
        texts = own.new_empty(self.size, len(own))
        dist.all_gather(list(texts), own, self._group)
        return [json.loads(bytes(row)) for row in texts.tolist()]

    def connect(self, device: torch.device) -> None:
        """NCCL needs every rank in a group's first operation, and a transfer may leave some out."""
        if device.type != "cpu":
            dist.all_reduce(torch.zeros(1, device=device), group=self._group)

    def circulate(
        self, schedule: Schedule, k: Tensor, v: Tensor
    ) -> Iterator[tuple[Stop, Tensor, Tensor]]:
        """The keys and values at each stop. The next stop's travel while the caller computes."""
        for stop, following in itertools.pairwise(schedule.stops):
            transfer = self.pass_on([k, v], schedule.working, stop.shift, following.shift)
            yield stop, k, v
            k, v = transfer.wait()
        yield schedule.stops[-1], k, v

    def pass_on(self, tensors: list[Tensor], layout: Layout, shift: int, to: int) -> Transfer:
        """Start to move tensors that belong to rank `r - shift`, to get those of `r - to`."""
        if to == shift:
            return Transfer([], [], tensors)
        target, source = ((self.rank + hop) % self.size for hop in (to - shift, shift - to))
        length = sum(map(len, layout[self.rank - to]))
        return self._start(
            [(target, x.contiguous()) for x in tensors],
            [(source, _with_length(x, length)) for x in tensors],
        )

    def move(self, tensors: Sequence[Tensor | None], source: Layout, target: Layout) -> list[Any]:
        """Deal the tokens out again. None stays None."""
        if source == target:
            return list(tensors)
        length = sum(map(len, target[self.rank]))
        moved = [None if x is None else _with_length(x, length) for x in tensors]
        pairs = [
            (x, y) for x, y in zip(tensors, moved, strict=True) if x is not None and y is not None
        ]
        sends, arrivals = [], []
        for peer, (old, new) in itertools.product(range(self.size), pairs):
            for origin, place in _shared(source[self.rank], target[peer]):
                if peer == self.rank:
                    new[:, :, place] = old[:, :, origin]
                else:
                    sends.append((peer, old[:, :, origin].contiguous()))
            if peer != self.rank:
                shared = _shared(source[peer], target[self.rank])
                arrivals += [(peer, new[:, :, place]) for _, place in shared]
        buffers = [(peer, home.new_empty(home.shape)) for peer, home in arrivals]
        for (_, home), buffer in zip(arrivals, self._start(sends, buffers).wait(), strict=True):
            home.copy_(buffer)
        return moved

    def _start(self, sends: list[Message], receives: list[Message]) -> Transfer:
        """Between two ranks, messages are matched by their order alone."""
        operations = [
            dist.P2POp(operation, buffer, group=self._group, group_peer=peer)
            for operation, messages in ((dist.isend, sends), (dist.irecv, receives))
            for peer, buffer in messages
            if buffer.numel() > 0
        ]
        requests = dist.batch_isend_irecv(operations) if operations else []
        return Transfer(requests, [x for _, x in sends], [x for _, x in receives])


def _with_length(x: Tensor, length: int) -> Tensor:
    return x.new_empty(*x.shape[:2], length, *x.shape[3:])


def _shared(old: tuple[range, ...], new: tuple[range, ...]) -> Iterator[tuple[slice, slice]]:
    """Where the tokens that two holdings have in common lie in each."""
    for (first, old_origin), (second, new_origin) in itertools.product(placed(old), placed(new)):
        if tokens := overlap(first, second):
            yield indices(tokens, old_origin), indices(tokens, new_origin)

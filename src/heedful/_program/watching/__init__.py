"""`watch`. Nothing here is in a call's way unless a watch is open."""

import contextlib
import threading
from collections.abc import Iterator

from heedful._dispatch import patch
from heedful._program.watching import missed, served
from heedful._program.watching.log import Log, open_logs
from heedful._program.watching.report import Watch
from heedful._spec.options import flag

_lock = threading.Lock()


@contextlib.contextmanager
def watch(check: bool = False) -> Iterator[Watch]:
    """Record the attention calls of all threads inside the block. Print the result for a table.

    It lists what heedful served, and what it saw go elsewhere. It does not `enable` anything.

    Args:
        check: Also compare sampled rows of each call with float64, look for NaN, and time
            PyTorch's attention beside each kind of call. This is slow, and changes no result.
    """
    log = Log(flag("check", check))
    with patch.standing_in(is_block=False):
        try:
            with _lock:
                open_logs.append(log)
                _switch(True)
            yield Watch(log)
        finally:
            with _lock:
                open_logs.remove(log)
                _switch(bool(open_logs))


def _switch(on: bool) -> None:
    served.switch(on)
    missed.switch(on)

"""Python runs this as each process of `heedful run` starts, the script's own children too.

It waits until the program imports PyTorch, so that what a script sets in `os.environ` before that
still counts, and processes that need no PyTorch start as fast as ever. Until then it can use
nothing of heedful's, since that imports PyTorch.
"""

import atexit
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

SETTINGS = "HEEDFUL_RUN"
_STOOD_IN_FOR = "flash_attn", "flash_attn_3", "flash_attn_interface"


class _Starter:
    """A finder of modules, which leaves the finding to the others."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings, self.is_waiting = settings, True

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if not self.is_waiting or name not in ("torch", "heedful", *_STOOD_IN_FOR):
            return None
        if name in _STOOD_IN_FOR:
            self.start()
        others = (x.find_spec(name, path) for x in sys.meta_path if x is not self)
        spec: Any = next(filter(None, others), None)
        if self.is_waiting and spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_start(module: ModuleType) -> None:
                is_outermost, self.is_waiting = self.is_waiting, False
                execute(module)
                if is_outermost:
                    self.start()

            spec.loader.exec_module = execute_and_start
        return spec

    def start(self) -> None:
        self.is_waiting = False
        import heedful
        from heedful.compat import flash_attn

        heedful.enable(precision=self.settings["precision"])
        flash_attn.install()
        if self.settings["watch"]:
            self.block = heedful.watch(self.settings["check"])
            atexit.register(self.report, self.block.__enter__(), os.getpid())

    def report(self, seen: Any, watcher: int) -> None:
        self.block.__exit__(None, None, None)
        is_first = watcher == self.settings["process"]
        if watcher == os.getpid() and (is_first or seen.served or seen.missed):
            sys.stdout.flush()
            title = "" if is_first else f"In process {watcher}:\n"
            sys.stderr.write(f"\n{title}{seen}\n")


def _run_the_usual_one() -> None:
    """This file hides any other of its name."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [x for x in sys.path if os.path.abspath(x) != folder]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _settings = json.loads(os.environ.get(SETTINGS, "{}"))
    if _settings.get("prefix") == sys.prefix:  # another environment may have no heedful
        sys.meta_path.insert(0, _Starter(_settings))
    _run_the_usual_one()

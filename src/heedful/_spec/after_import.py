"""Hooking into a module that takes too long to import unless the program does so anyway."""

import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call the hook now if the module has been imported, and otherwise once it is."""
    if (module := sys.modules.get(name)) is not None:
        hook(module)
        return
    _waiting.setdefault(name, []).append(hook)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                for hook in _waiting.pop(module.__name__, ()):  # a loader may serve other modules
                    hook(module)

            spec.loader.exec_module = execute_and_hook
        return spec

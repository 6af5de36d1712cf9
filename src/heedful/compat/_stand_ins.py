"""Lets `import` and `importlib.metadata` find a layer under the name of an absent library."""

import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_LAYERS = "heedful.compat."


def stand_in_for(distribution: str, version: str, *packages: str) -> bool:
    """Whether the layer will be found. `packages` are top-level names, there and among ours."""
    for finder in sys.meta_path:
        if isinstance(finder, _Finder) and finder.distribution == distribution:
            return finder.is_needed()
    finder = _Finder(distribution, version, packages)
    sys.meta_path.append(finder)
    return finder.is_needed()


class _Finder:
    """It asks at each import whether the real library is there, since `sys.path` may change."""

    def __init__(self, distribution: str, version: str, packages: Sequence[str]) -> None:
        self.distribution, self.version, self.packages = distribution, version, packages

    def is_needed(self) -> bool:
        others = [x for x in sys.meta_path if not isinstance(x, _Finder)]
        for name in self.packages:
            if (module := sys.modules.get(name)) is not None:
                if getattr(module, "__loader__", None) is not self:
                    return False
            elif any(x.find_spec(name, None) for x in others if hasattr(x, "find_spec")):
                return False
        return True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.packages or not self.is_needed():
            return None
        if (ours := importlib.util.find_spec(_LAYERS + name)) is None:
            return None
        # A package gets an empty path, so that its modules come back here and run only once.
        is_package = ours.submodule_search_locations is not None
        spec = ModuleSpec(name, self, origin=ours.origin, is_package=is_package)  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, value in vars(importlib.import_module(_LAYERS + module.__name__)).items():
            if not name.startswith("__") or name in ("__all__", "__doc__", "__version__"):
                setattr(module, name, value)

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        """Libraries that find a module go on to ask for its version, and fail if it has none."""
        wanted = getattr(context, "name", None) or self.distribution
        is_whole_path = getattr(context, "path", sys.path) == sys.path
        if _normal(wanted) == _normal(self.distribution) and is_whole_path and self.is_needed():
            yield _Distribution(self)


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, finder: _Finder) -> None:
        self._texts = {
            "METADATA": (
                f"Metadata-Version: 2.1\nName: {finder.distribution}\nVersion: {finder.version}\n"
                "Summary: heedful's compatibility layer\n"
            ),
            "top_level.txt": "\n".join(finder.packages),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


def _normal(name: str) -> str:
    return name.lower().replace("_", "-")

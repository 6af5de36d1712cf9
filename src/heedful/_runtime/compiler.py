"""Calling Triton's compiler, with its slow steps side by side and its disk cache's keys stable."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass
from typing import Any


def compile_function(function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    from triton import knobs

    if knobs.runtime.jit_cache_hook or knobs.runtime.jit_post_compile_hook:
        _spell_records_for_hooks()
    _start_triton()
    _hash_helpers_first(function)
    _build_launchers_early(function)
    return function.warmup(*arguments, **options)


@contextlib.contextmanager
def _meanwhile(fill_cache: Callable[[], object]) -> Iterator[None]:
    """If that fails or cannot start, Triton does the work later, and reports any error then."""
    with ThreadPoolExecutor(1) as other:
        with contextlib.suppress(RuntimeError):  # no thread can start while Python shuts down
            other.submit(fill_cache)
        yield


@functools.cache
def _start_triton() -> None:
    """Triton first hashes its own library, and builds its driver in C. Here those overlap."""
    from triton.runtime import cache, driver

    with _meanwhile(cache.triton_key):
        driver.active.get_current_target()


def _build_launchers_early(function: Any) -> None:
    """Triton 3.6 builds a launcher in C for each kernel, and would wait for the binary first."""
    import triton

    active = triton.runtime.driver.active
    if triton.__version__.startswith("3.6.") and type(active).__name__ == "CudaDriver":
        function.device_caches[active.get_current_device()]  # its first use resets `compile`
        function.compile = _compile_beside_launcher


def _compile_beside_launcher(source: Any, **options: Any) -> Any:
    import triton
    from triton.backends.nvidia import driver

    def build_launcher() -> None:
        # It asks of each descriptor's layout only whether there is one.
        layouts = [True for x in source.signature.values() if str(x).startswith("tensordesc")]
        text = driver.make_launcher(source.constants, source.signature, layouts)
        needs = driver.library_dirs(), driver.include_dirs, driver.libraries
        driver.compile_module_from_src(text, "__triton_launcher", *needs)

    with _meanwhile(build_launcher):
        return triton.compile(source, **options)


@functools.cache
def _spell_records_for_hooks() -> None:
    """Triton hands its hooks a kernel's constants as JSON, which has no form for a record."""
    from triton.runtime import jit

    serialize = jit.serialize_specialization_data

    def with_records(name: str, signature: Any, constants: Any, *others: Any) -> Any:
        spelt = {key: repr(x) if is_dataclass(x) else x for key, x in constants.items()}
        return serialize(name, signature, spelt, *others)

    jit.serialize_specialization_data = with_records


def _hash_helpers_first(function: Any) -> None:
    """Triton 3.6's key for its disk cache would depend on which kernels the process used before."""
    if getattr(function, "hash", "") is None:
        for name in function.fn.__code__.co_names:
            found = function.__globals__.get(name)
            for helper in getattr(found, "hash_attrs", [found]):  # an aggregate has its methods
                _hash_helpers_first(helper)
        hash(function)

"""Patches Numba's private attributes. pyproject.toml bounds Numba's minor version, and each patch has a test."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError, dumps
from typing import Any
from zlib import crc32

from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys
from numba.core.types import unliteral

_JIT_PATH = Path(__file__).with_name("jit.py")
_CACHE_ERRORS = (OSError, EOFError, UnpicklingError, AttributeError, ImportError)
"""Unpickling raises the last two if the index of an earlier release names a class that no longer exists."""


def patch_literal_dispatch(compiled: Any) -> None:
    """Stop Numba from compiling another specialization of `compiled` for each literal argument type."""
    if isinstance(compiled, Dispatcher):  # With the JIT disabled, it is a plain function.
        resolve = compiled.get_call_template
        compiled.get_call_template = lambda types, keywords: resolve(tuple(map(unliteral, types)), keywords)


def patch_disk_cache(compiled: Any) -> None:
    """Make the cache of `compiled` track its dependencies, survive I/O errors, and load quickly."""
    if not isinstance(compiled, Dispatcher):
        return
    disk_cache, index = compiled._cache, compiled._cache._cache_file
    # Numba checks only the kernel's own file, but it inlines subroutines and constants from jit.py and sibling files.
    index._source_stamp = (index._source_stamp, _get_source_mtimes(Path(compiled.py_func.__code__.co_filename).parent))
    # The private methods skip the refresh of the target context, which imports all of Numba's implementations.
    disk_cache.load_overload = partial(_try_cache, disk_cache._load_overload, index._index_path)
    disk_cache.save_overload = partial(_try_cache, disk_cache._save_overload, index._index_path)
    disk_cache._impl.rebuild = partial(_rebuild_overload, disk_cache._impl.rebuild)


def patch_cache_miss(compiled: Any, choose_substitute: Callable[..., Callable[..., Any] | None]) -> None:
    """Let `choose_substitute` supply the function to call when `compiled` has no code for its arguments' types."""
    if not isinstance(compiled, Dispatcher):
        return
    compile_for_arguments, disk_cache = compiled._compile_for_args, compiled._cache

    def resolve_call(*arguments: Any) -> Any:
        signature = tuple(map(compiled.typeof_pyval, arguments))
        with suppress(*_CACHE_ERRORS):
            if (
                disk_cache._index_key(signature, compiled.targetctx.codegen())
                not in disk_cache._cache_file._load_index()
            ):
                marker = Path(f"{disk_cache._cache_file._index_path}.{crc32(str(signature).encode()):x}.pending")
                if substitute := choose_substitute(compiled, signature, arguments, marker):
                    return substitute
        return compile_for_arguments(*arguments)

    compiled._compile_for_args = resolve_call


def _try_cache(operation: Callable[..., Any], index_path: str, *arguments: Any) -> Any:
    """Call `operation`. On a full disk or a corrupt cache, delete the index, which may refer to stale code."""
    try:
        return operation(*arguments)
    except _CACHE_ERRORS:
        with suppress(OSError):
            os.unlink(index_path)
        return None


def _rebuild_overload(rebuild: Callable[..., Any], context: Any, payload: Any) -> Any:
    """Load cached code without Numba's slow import of SciPy and of all its implementations.

    Compiled code needs at most the allocator, unless it calls `hash`, whose secret those imports supply.
    """
    if b"NRT_" in dumps(payload[0]):
        rtsys.initialize(context)
    return rebuild(context, payload)


@cache
def _get_source_mtimes(directory: Path) -> list[float]:
    return [path.stat().st_mtime for path in (_JIT_PATH, *sorted(directory.glob("*.py")))]

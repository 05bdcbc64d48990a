"""Runs kernels as plain Python for a limited time, and has another process compile them."""

import pickle
import sys
import time
from annotationlib import Format, get_annotations
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from threading import RLock, Thread, Timer
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, Never

import numpy as np

from dmql.common.background_process import start_background_process
from dmql.common.tiered_execution import InterpretationAbortedError, interpreter_slot

_TIMEOUT_SECONDS = 5.0
"""This is under half the time to compile the kernels of a search."""
_MAX_ARGUMENT_BYTES = 128_000_000
"""This includes scratch buffers, which have 74 MB for the smallest pattern search."""
_MAX_COMPILE_SECONDS = 180
"""An older marker is of a process that has failed, so its kernel is compiled in the foreground."""
_MONITORING_TOOL = 4
"""One of the two IDs that `sys.monitoring` reserves for no kind of tool."""
_SCALAR_ANNOTATIONS = frozenset({"bool", "int", "float", "Integer", "np.uint64"})
_LOCK = RLock()


def choose_interpreted(
    kernel: Any, signature: Any, arguments: tuple[Any, ...], marker: Path
) -> Callable[..., Any] | None:
    """Return the interpreted form of `kernel`, or None if it should be compiled now.

    The file `marker` exists while a process compiles `kernel` for `signature`.
    """
    if (slot := interpreter_slot.get()) is None or _count_bytes(arguments) > _MAX_ARGUMENT_BYTES:
        return None
    with suppress(FileNotFoundError):
        if time.time() - marker.stat().st_mtime > _MAX_COMPILE_SECONDS:
            marker.unlink()
            return None
    with _LOCK:
        if not _claim_monitoring_tool():
            return None
        if not isinstance(slot.interpreter, KernelInterpreter):
            slot.interpreter = KernelInterpreter()
        return slot.interpreter.add_kernel(kernel, signature, marker)


class KernelInterpreter:
    """Holds one statement's copies of the kernel modules, in which every function is uncompiled."""

    def __init__(self) -> None:
        self._namespaces: dict[str, dict[str, Any]] = {}
        self._jobs: dict[Path, tuple[str, str, Any]] = {}
        self._code_objects: list[CodeType] = []
        self._numpy = _build_caching_numpy()
        self._is_expired = False
        self._timer = Timer(_TIMEOUT_SECONDS, self._expire)
        self._timer.daemon = True
        self._timer.start()

    def add_kernel(self, kernel: Any, signature: Any, marker: Path) -> Callable[..., Any]:
        if self._is_expired:
            _abort_interpretation()
        function = self._copy_value(kernel)
        self._jobs[marker] = function.__module__, function.__name__, signature

        def run_kernel(*arguments: Any) -> Any:
            try:
                # NumPy's narrow integers overflow where Numba widens them.
                with np.errstate(all="ignore", over="raise"):
                    return function(*arguments)
            except Exception as error:
                raise InterpretationAbortedError from error

        return run_kernel

    def close(self, *, should_compile: bool) -> None:
        self._timer.cancel()
        if should_compile and (jobs := {marker: job for marker, job in self._jobs.items() if _claim_marker(marker)}):
            _start_compiler(jobs)

    def _expire(self) -> None:
        """Make the next loop iteration of a running kernel raise, which costs nothing until now."""
        with _LOCK:
            self._is_expired = True
            for code in self._code_objects:
                sys.monitoring.set_local_events(_MONITORING_TOOL, code, sys.monitoring.events.JUMP)

    def _copy_value(self, value: Any) -> Any:
        if value is np:
            return self._numpy
        if isinstance(value, ModuleType) and value.__name__.startswith(f"{__package__}."):
            return SimpleNamespace(self._copy_namespace(vars(value)))
        if isinstance(function := getattr(value, "py_func", None), FunctionType):
            self._code_objects.append(code := function.__code__.replace())
            copy = FunctionType(code, self._copy_namespace(function.__globals__), None, function.__defaults__)
            return lru_cache(maxsize=None, typed=True)(copy) if _has_only_scalar_parameters(function) else copy
        return value

    def _copy_namespace(self, original: dict[str, Any]) -> dict[str, Any]:
        if (name := original["__name__"]) not in self._namespaces:
            namespace = self._namespaces[name] = dict(original)
            namespace.update({key: self._copy_value(value) for key, value in original.items()})
        return self._namespaces[name]


def _build_caching_numpy() -> ModuleType:
    """Return a copy of NumPy that memoizes integer casts, which take ten times as long as a cache hit."""
    module = ModuleType(np.__name__)
    vars(module).update(vars(np))
    for scalar_type in (np.int64, np.uint64):
        cast = cache(scalar_type)
        vars(cast)["dtype"] = np.dtype(scalar_type)  # NumPy accepts any object with this attribute as a dtype.
        setattr(module, scalar_type.__name__, cast)
    return module


def _has_only_scalar_parameters(function: FunctionType) -> bool:
    """Such a function is pure, since compiled code cannot modify a global."""
    annotations = get_annotations(function, format=Format.STRING)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return all(annotations.get(name) in _SCALAR_ANNOTATIONS for name in names)


def _abort_interpretation(*arguments: object) -> Never:
    raise InterpretationAbortedError


def _claim_monitoring_tool() -> bool:
    if sys.monitoring.get_tool(_MONITORING_TOOL) is None:
        sys.monitoring.use_tool_id(_MONITORING_TOOL, __name__)
        sys.monitoring.register_callback(_MONITORING_TOOL, sys.monitoring.events.JUMP, _abort_interpretation)
    return sys.monitoring.get_tool(_MONITORING_TOOL) == __name__


def _count_bytes(value: object) -> int:
    return sum(map(_count_bytes, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)


def _claim_marker(marker: Path) -> bool:
    with suppress(OSError):
        marker.touch(exist_ok=False)
        return True
    return False


def _start_compiler(jobs: dict[Path, tuple[str, str, Any]]) -> None:
    """Start a process that outlives this one, since a command may end long before its kernels are compiled."""
    with suppress(OSError):
        process = start_background_process(f"{__package__}.background_compiler", "compile_jobs")
        assert process.stdin
        with process.stdin:
            pickle.dump(jobs, process.stdin)
        Thread(target=process.wait, name="dmql compiler", daemon=True).start()

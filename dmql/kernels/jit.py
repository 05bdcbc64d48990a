"""Provides the JIT decorators for kernels, and the intrinsics that Numba lacks."""

from collections.abc import Callable
from threading import Lock
from typing import Any, cast

import numba
import numpy as np
from numba.core import cgutils, event
from numba.extending import intrinsic, overload
from numpy.typing import NDArray

from dmql.common.array_types import Int64s
from dmql.common.thread_pool import delay_callback
from dmql.kernels.numba_patches import patch_cache_miss, patch_disk_cache, patch_literal_dispatch
lazy from dmql.kernels.interpreter import choose_interpreted

type Integer = int | np.int64

END_OF_ROW = -1
"""The delimiter in flat arrays of item codes."""

_ATOMIC_LOCK = Lock()
_COMPILE_MESSAGE = "compiling a kernel; this takes a few seconds, once after installing"


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls. It releases the GIL, and cannot allocate arrays.

    Without allocation there are no reference counts, which makes both compiling and running faster.
    """
    return _compile_kernel(function, _nrt=False)


def allocating_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls and that allocates arrays."""
    return _compile_kernel(function)


def inlined[F: Callable[..., Any]](function: F) -> F:
    """Compile a subroutine that is always inlined. A call would pass seven values per array argument."""
    return subroutine(function, forceinline=True)


def subroutine[F: Callable[..., Any]](function: F, **options: bool) -> F:
    """Compile a function that only kernels call. It cannot allocate or return arrays."""
    options |= {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled = numba.njit(error_model="numpy", **options)(function)
    patch_literal_dispatch(compiled)
    return cast(F, compiled)


def _compile_kernel[F: Callable[..., Any]](function: F, **options: bool) -> F:
    flags = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, **options}
    try:
        compiled = numba.njit(cache=True, **flags)(function)
    except RuntimeError:  # No cache directory is writable, so each process compiles the kernel.
        return cast(F, numba.njit(**flags)(function))
    patch_disk_cache(compiled)
    patch_cache_miss(compiled, lambda *arguments: choose_interpreted(*arguments))
    return cast(F, compiled)


class _CompileListener(event.Listener):  # type: ignore[misc]
    def on_start(self, started: Any) -> None:
        delay_callback.get()(_COMPILE_MESSAGE)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())


def define_intrinsic[F: Callable[..., Any]](emit: Callable[..., Any]) -> Callable[[F], F]:
    """Return a decorator that replaces an int64 function, in kernels, with the LLVM IR that `emit` builds.

    The Python body runs only when the JIT is disabled.
    """

    def register_overload(function: F) -> F:
        @intrinsic  # type: ignore[untyped-decorator]
        def resolve_types(_typing: Any, arguments: Any) -> Any:
            def generate_code(context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                unwrapped = [
                    context.make_array(arg_type)(context, builder, value).data
                    if isinstance(arg_type, numba.types.Array)
                    else context.cast(builder, value, arg_type, numba.int64)
                    for arg_type, value in zip(arguments, values, strict=True)
                ]
                return emit(builder, *unwrapped)

            return numba.int64(arguments), generate_code

        overload(function, jit_options={"_nrt": False})(lambda *values: lambda *values: resolve_types(values))
        return function

    return register_overload


@define_intrinsic(lambda builder, word: builder.ctpop(word))
def count_bits(word: np.uint64) -> int:
    return int(word).bit_count()


def _emit_prefetch(builder: Any, array: Any, index: Any) -> Any:
    address = builder.bitcast(builder.gep(array, [index]), cgutils.voidptr_t)
    read_access, locality, data_cache = map(cgutils.int32_t, (0, 3, 1))
    signature = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
    function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], signature)
    builder.call(function, [address, read_access, locality, data_cache])
    return index


@define_intrinsic(_emit_prefetch)
def prefetch(array: NDArray[Any], index: Integer) -> int:
    """Start to load `array[index]` into the cache."""
    return int(index)


@define_intrinsic(lambda builder, pointer: builder.load_atomic(pointer, "monotonic", 8))
def atomic_load(counter: Int64s) -> int:
    """Return `counter[0]` with an atomic load. The compiler would hoist a plain load out of its loop."""
    return int(counter[0])


@define_intrinsic(lambda builder, pointer, amount: builder.atomic_rmw("add", pointer, amount, "monotonic"))
def atomic_add(counter: Int64s, amount: int) -> int:
    """Atomically add `amount` to `counter[0]`, and return the previous value."""
    with _ATOMIC_LOCK:
        counter[0] += amount
        return int(counter[0]) - amount

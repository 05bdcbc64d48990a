"""Provides a vector of float32 lanes for kernels.

Numba vectorizes only innermost loops, so it cannot keep several accumulators in vector registers. In compiled code a
vector is an LLVM vector, which LLVM maps to the CPU's registers; in plain Python it is a NumPy array.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

type Vector = NDArray[np.float32]

LANES = 16

_ir = cgutils.ir
_FLOAT_LANES = _ir.VectorType(_ir.FloatType(), LANES)
_CONTRACT = ("contract",)
"""Allows fused multiply-add, so the last bit of a result depends on the CPU."""


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("float32_vector")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOAT_LANES))


def _define_operation[F: Callable[..., Any]](
    result: Any, parameters: tuple[type, ...], emit: Callable[..., Any]
) -> Callable[[F], F]:
    """Return a decorator that replaces a function, in kernels, with the LLVM IR that `emit` builds.

    `emit` receives an array as a pointer to its data, and a float as a float32.
    """

    def resolve_type(*arguments: Any) -> Any:
        is_match = len(arguments) == len(parameters) and all(map(isinstance, arguments, parameters, strict=True))
        return result if is_match else None

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def unwrap_value(numba_type: Any, value: Any) -> Any:
            if isinstance(numba_type, types.Array):
                return context.make_array(numba_type)(context, builder, value).data
            is_float = isinstance(numba_type, types.Float)
            return context.cast(builder, value, numba_type, types.float32) if is_float else value

        return emit(builder, *map(unwrap_value, signature.args, values, strict=True))

    def register_function(function: F) -> F:
        resolve_type.__dict__["pysig"] = inspect.signature(function)
        type_callable(function)(lambda context: resolve_type)
        lower_builtin(function, *parameters)(generate_code)
        return function

    return register_function


def _call_intrinsic(builder: Any, name: str, result: Any, vector: Any) -> Any:
    signature = _ir.FunctionType(result, [_FLOAT_LANES])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32"), [vector])


def _emit_address(builder: Any, array: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(array, [offset]), _FLOAT_LANES.as_pointer())


def _emit_broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(_FLOAT_LANES(None), value, cgutils.int32_t(0))
    return builder.shuffle_vector(vector, vector, _ir.VectorType(cgutils.int32_t, LANES)(None))


_PAIR, _ADDRESS = (_VectorType, _VectorType), (types.Array, types.Integer)
_define_operation(_VECTOR, _PAIR, lambda builder, a, b: builder.fadd(a, b, flags=_CONTRACT))(operator.add)
_define_operation(_VECTOR, _PAIR, lambda builder, a, b: builder.fsub(a, b, flags=_CONTRACT))(operator.sub)
_define_operation(_VECTOR, _PAIR, lambda builder, a, b: builder.fmul(a, b, flags=_CONTRACT))(operator.mul)


@_define_operation(_VECTOR, (types.Float,), _emit_broadcast)
def broadcast_value(value: float) -> Vector:
    return np.full(LANES, value, np.float32)


@_define_operation(_VECTOR, _ADDRESS, lambda builder, *address: builder.load(_emit_address(builder, *address), align=4))
def load_vector(array: NDArray[np.float32], offset: int) -> Vector:
    return array[offset : offset + LANES].copy()


@_define_operation(
    types.none,
    (_VectorType, *_ADDRESS),
    lambda builder, vector, *address: builder.store(vector, _emit_address(builder, *address), align=4) and None,
)
def store_vector(vector: Vector, array: NDArray[np.float32], offset: int) -> None:
    array[offset : offset + LANES] = vector


@_define_operation(
    _VECTOR, _PAIR * 2, lambda builder, a, b, *choices: builder.select(builder.fcmp_ordered("<", a, b), *choices)
)
def select_if_less(left: Vector, right: Vector, if_less: Vector, otherwise: Vector) -> Vector:
    return np.where(left < right, if_less, otherwise)


@_define_operation(_VECTOR, (_VectorType,), lambda builder, a: _call_intrinsic(builder, "sqrt", _FLOAT_LANES, a))
def compute_square_roots(vector: Vector) -> Vector:
    return np.sqrt(vector)


def _emit_minimum(builder: Any, vector: Any) -> Any:
    call = _call_intrinsic(builder, "vector.reduce.fmin", _FLOAT_LANES.element, vector)
    call.fastmath.add("nnan")
    return builder.fpext(call, _ir.DoubleType())


@_define_operation(types.float64, (_VectorType,), _emit_minimum)
def find_minimum(vector: Vector) -> float:
    """Return the smallest lane of `vector`, which must not contain NaN."""
    return float(vector.min())

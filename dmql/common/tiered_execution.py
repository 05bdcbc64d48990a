"""Lets a statement on small data interpret the kernels that are not compiled yet, instead of waiting for them."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

WAIT_VARIABLE = "DMQL_WAIT_FOR_COMPILER"


class InterpretationAbortedError(Exception):
    """An interpreted kernel ran out of time, or may not give the result of its compiled code."""


class Interpreter(Protocol):
    def close(self, *, should_compile: bool) -> None: ...


@dataclass
class InterpreterSlot:
    """The first kernel that is not cached fills this, so that a statement without one imports no Numba."""

    interpreter: Interpreter | None = None


interpreter_slot: ContextVar[InterpreterSlot | None] = ContextVar("interpreter_slot", default=None)


def run_tiered[T](compute: Callable[[], T]) -> T:
    """Return `compute()`, which must be repeatable: if interpreting fails, it runs again with compiled kernels."""
    if os.environ.get(WAIT_VARIABLE):
        return compute()
    slot, is_finished = InterpreterSlot(), False
    try:
        with interpreter_slot.set(slot):
            result, is_finished = compute(), True
        return result
    except InterpretationAbortedError:
        pass
    finally:
        if slot.interpreter:
            slot.interpreter.close(should_compile=is_finished)
    return compute()

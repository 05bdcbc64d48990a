"""Compiles kernels into the disk cache, in the process that interpreter.py starts."""

import pickle
import sys
from importlib import import_module


def compile_jobs() -> None:
    # Reading everything first lets the parent continue while this process imports Numba.
    content = sys.stdin.buffer.read()
    for marker, (module, name, signature) in pickle.loads(content).items():
        getattr(import_module(module), name).compile(signature)
        marker.unlink(missing_ok=True)

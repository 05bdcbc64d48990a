"""Allocates NumPy arrays from Arrow's memory pool."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray


def allocate_array(length: int, dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialized array. The pool reuses pages, where NumPy would fault in new ones for a large array."""
    return np.frombuffer(pa.allocate_buffer(length * np.dtype(dtype).itemsize), dtype)

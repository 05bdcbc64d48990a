"""Names the NumPy array types, without importing Arrow or Numba."""

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Int16s = NDArray[np.int16]
type Int32s = NDArray[np.int32]
type Int64s = NDArray[np.int64]
type UInt16s = NDArray[np.uint16]
type UInt32s = NDArray[np.uint32]
type Bytes = NDArray[np.uint8]
type Flags = NDArray[np.bool_]
type Bitmaps = NDArray[np.uint64]

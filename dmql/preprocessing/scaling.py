"""Scales numbers as (value - offset) / divisor, in arrays and in SQL, with the same rounding in both."""

import msgspec
import numpy as np

from dmql.common.array_types import Floats
from dmql.common.sql import Expression, SqlArgument, sql


class FeatureScaler(msgspec.Struct, frozen=True):
    """Transforms an attribute from its original units to those of the feature space."""

    logarithmic: bool = False
    offset: float = 0.0
    divisor: float = msgspec.field(default=1.0, name="spread")

    def transform(self, values: Floats, out: Floats | None = None) -> Floats:
        return scale_values(to_signed_log(values) if self.logarithmic else values, self.offset, self.divisor, out)


def scale_values(values: Floats, offset: float, divisor: float, out: Floats | None = None) -> Floats:
    shifted = np.subtract(values, offset, out=out)
    return shifted if divisor == 1 else np.divide(shifted, divisor, out=shifted)


def build_scaling_sql(value: Expression, offset: SqlArgument, divisor: SqlArgument) -> Expression:
    return sql("($value - $offset) / $divisor", value=value, offset=offset, divisor=divisor)


def to_signed_log(values: Floats) -> Floats:
    return np.asarray(np.copysign(np.log(1 + np.abs(values)), values))


def build_signed_log_sql(value: Expression) -> Expression:
    return sql("sign($value) * ln(1 + abs($value))", value=value)

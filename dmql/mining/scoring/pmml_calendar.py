"""Parses ISO dates and extracts their parts with PMML's arithmetic. It has no such functions that all engines support.

Years are counted from 1 March, so that a leap day is the last day of its year.
"""

from dataclasses import dataclass

from dmql.mining.scoring.pmml_document import (
    Field,
    Operand,
    PmmlDocument,
    apply_function,
    apply_if_present,
    build_bins,
    build_coalesce,
)

DAY_SECONDS = 86_400

_EPOCH_DAY = 719_468
"""The days from 1 March of year 0 to 1 January 1970."""
_DAY_NAMES = ("Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
# PMML4S truncates a constant at a closing bracket, so the patterns have no character classes.
_TIME = r"(\d\d?):(\d\d):?(\d*\.?\d*)(?:Z|\+00:?0?0?)?"
_DATE_PATTERN = rf"^(\d{{4}})-(\d\d)-(\d\d)(?:(?: |T){_TIME})?$"
_TIME_PATTERN = rf"^(?:\d{{4}}-\d\d-\d\d(?: |T))?{_TIME}$"


@dataclass(frozen=True)
class PmmlCalendar:
    document: PmmlDocument
    name: str
    """The prefix of the derived fields' names."""

    def parse_timestamp(self, text: Field) -> Field:
        """Return the seconds since 1970 of a date with an optional time; missing for any other `text`."""
        year, month, day = self._parse_groups(text, _DATE_PATTERN)
        year, month_index = self._derive_divmod(self._sum_terms(-3, (year, 12), (month, 1)), 12)
        leap_days = [(self._derive_divmod(year, period)[0], sign) for period, sign in ((4, 1), (100, -1), (400, 1))]
        day_of_year = self._derive_divmod(self._sum_terms(2, (month_index, 153)), 5)[0]
        days = self._sum_terms(-1 - _EPOCH_DAY, (year, 365), *leap_days, (day_of_year, 1), (day, 1))
        return self._sum_terms(0, (days, DAY_SECONDS), (build_coalesce(self.parse_time(text), 0), 1))

    def parse_time(self, text: Field) -> Field:
        """Return the seconds since midnight of a time or a timestamp."""
        hour, minute, second = self._parse_groups(text, _TIME_PATTERN)
        return self._sum_terms(0, (hour, 3600), (minute, 60), (second, 1))

    def extract_part(self, part: str, timestamp: Field) -> Field:
        """Return the value of the SQL function named `part`, for seconds since 1970."""
        days, seconds = self._derive_divmod(timestamp, DAY_SECONDS)
        if part in ("hour", "minute"):
            return self._derive_divmod(self._derive_divmod(seconds, 60)[0], 60)[part == "minute"]
        if part in ("dayofweek", "dayname"):
            weekday = self._derive_divmod(self._sum_terms(4, (days, 1)), 7)[1]
            names = build_bins(weekday, range(1, 7), _DAY_NAMES)
            return self.document.derive_field(self.name, names, "string") if part == "dayname" else weekday
        century, quarter_days = self._derive_divmod(self._sum_terms(4 * _EPOCH_DAY + 3, (days, 4)), 146_097)
        year, quarter_days = self._derive_divmod(
            self._sum_terms(3, (self._derive_divmod(quarter_days, 4)[0], 4)), 1_461
        )
        months, fifth_days = self._derive_divmod(
            self._sum_terms(2 + 2 * 153, (self._derive_divmod(quarter_days, 4)[0], 5)), 153
        )
        carry, month_index = self._derive_divmod(months, 12)
        if part == "year":
            return self._sum_terms(0, (century, 100), (year, 1), (carry, 1))
        dividend, divisor = {"quarter": (month_index, 3), "month": (month_index, 1), "day": (fifth_days, 5)}[part]
        return self._sum_terms(1, (self._derive_divmod(dividend, divisor)[0], 1))

    def _parse_groups(self, text: Field, pattern: str) -> list[Field]:
        """Return the first three groups of `pattern` as numbers. An empty group is 0."""
        is_match = self.document.derive_field(self.name, apply_if_present("matches", text, pattern), "boolean")
        groups = (apply_function("replace", text, pattern, f"0${index}") for index in (1, 2, 3))
        return [self._derive_number(apply_function("if", build_coalesce(is_match, False), group)) for group in groups]

    def _sum_terms(self, constant: int, *terms: tuple[Operand, int]) -> Field:
        total: Operand = constant
        for operand, factor in terms:
            total = apply_function("+", total, apply_function("*", operand, factor))
        return self._derive_number(total)

    def _derive_divmod(self, dividend: Field, divisor: int) -> tuple[Field, Field]:
        """Return the floor of the quotient, and the remainder."""
        quotient = self._derive_number(apply_function("floor", apply_function("/", dividend, divisor)))
        return quotient, self._derive_number(apply_function("-", dividend, apply_function("*", quotient, divisor)))

    def _derive_number(self, expression: Operand) -> Field:
        return self.document.derive_field(self.name, expression)

"""Recognizes latitude and longitude columns by their names, and wraps longitudes."""

import re
from collections.abc import Iterable

from dmql.common.array_types import Floats
from dmql.statistics.column_profiles import split_name

_LATITUDE_WORDS = frozenset({"lat", "latitude"})
_LONGITUDE_WORDS = frozenset({"lon", "lng", "long", "longitude"})
_EXPRESSION = re.compile(r"\w\(|[*/+]| - ")
"""An unnamed expression, such as `abs(lat)`, is not a coordinate."""
_UNIT = re.compile(r"[\s_]*[(\[]?(?:°|(?<=[\s_(\[])deg(?:rees)?)[\s_]*(?:n|e|north|east)?[)\]]?$", re.IGNORECASE)
"""A suffix such as `(°N)` or `_deg_east`, which may differ between the two names."""


def find_coordinate_pairs(names: Iterable[str]) -> list[tuple[str, str]]:
    """Return each latitude and longitude whose names are otherwise equal, as `pickup_lat` and `pickup_lon` are."""
    latitudes, longitudes = dict[tuple[str, ...], str](), dict[tuple[str, ...], str]()
    for name in names:
        stem = _UNIT.sub("", name)
        words = [] if _EXPRESSION.search(stem) else split_name(stem)
        for keywords, by_qualifier in ((_LATITUDE_WORDS, latitudes), (_LONGITUDE_WORDS, longitudes)):
            if not keywords.isdisjoint(words):
                by_qualifier.setdefault(tuple(word for word in words if word not in keywords), name)
    return [(name, longitudes[qualifier]) for qualifier, name in latitudes.items() if qualifier in longitudes]


def wrap_degrees(angles: Floats) -> Floats:
    """Return the equivalent of `angles` from -180 to 180."""
    return (angles + 180) % 360 - 180

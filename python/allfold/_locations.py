"""Min and max, with where they are."""

import array
import operator
from typing import Any

from allfold._group_base import GroupBase
from allfold._native import locate


class Locations(GroupBase):
    """The counterparts of MPI's ``MINLOC`` and ``MAXLOC``. They block."""

    __slots__ = ()

    def min_loc(self, value: Any, location: Any = None) -> tuple[Any, Any]:
        """Returns the least of all ranks' `value`, and the `location` that its rank gave: an
        integer, by default the rank. Of equal values, the lowest location wins. As for the op
        "min", -0.0 is below 0.0, and a NaN wins.

        For a NumPy array it does so element by element, and returns two new arrays."""
        return self._locate("min_loc", value, location)

    def max_loc(self, value: Any, location: Any = None) -> tuple[Any, Any]:
        """`min_loc` for the greatest value. The lowest location still wins a tie."""
        return self._locate("max_loc", value, location)

    def _locate(self, name: str, value: Any, location: Any) -> tuple[Any, Any]:
        location = self._native.rank if location is None else location
        is_number = type(value) in (int, float)
        try:
            values, locations = (_cells if is_number else _arrays)(value, location)
        except BaseException as cause:
            self._native.refuse(name, cause)
        locate(self._native, name, values, locations)
        if is_number:
            return values[0], locations[0]
        return (values, locations) if values.ndim else (values[()], int(locations))


def _cells(value: float, location: int) -> tuple[Any, Any]:
    code = "d" if isinstance(value, float) else "q"
    return array.array(code, [value]), array.array("q", [operator.index(location)])


def _arrays(value: Any, location: Any) -> tuple[Any, Any]:
    import numpy

    values = numpy.array(value, order="C")
    locations = numpy.empty(values.shape, "int64")
    is_number = isinstance(location, numpy.integer)
    numpy.copyto(locations, int(location) if is_number else location, casting="safe")
    return values, locations

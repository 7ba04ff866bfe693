"""Records that come with their place in the source: what a pipeline hands to the adapt pass.

Each item is (mark, number, record). Reading from `mark` gives exactly the items after this one. A mark is a
count of the source's records, or a sequence that starts with the mark of the operation before, and it
survives JSON. `number` is the record's number, for errors and for seeded maps.
"""

from collections.abc import Iterator
from typing import Any

Mark = Any
Tracked = Iterator[tuple[Mark, int, Any]]

# In place of a record: the source moved on but gave nothing, as when a filter refuses one.
NOTHING: Any = object()


def records_read(mark: Mark) -> int:
    """How many records of the first source lie before a mark."""
    while isinstance(mark, tuple | list):
        mark = mark[0]
    return mark or 0

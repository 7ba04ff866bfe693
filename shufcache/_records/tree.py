"""The nesting of records: dicts, tuples, named tuples and dataclasses. A list is a leaf, as an array is.

Batches keep the classes of their records, so batching goes by `Node`. Frameworks and padding values need only the keys,
and go by `members`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shufcache._records import kinds

ROOT = "record"
_LEAVES = frozenset([np.ndarray, list, str, bytes, bool, int, float, complex, type(None), *np.sctypeDict.values()])


class Node(NamedTuple):
    """One level of nesting, without its values."""

    kind: type
    keys: Sequence[Any]  # of a dict, positions in a tuple, or names of attributes
    fields: tuple[str, ...] = ()  # the attributes that the class declares
    extras: tuple[str, ...] = ()  # and the others

    def members(self, value: Any) -> Sequence[Any]:
        if self.kind is dict:
            return [value[key] for key in self.keys]
        return value if self.kind is tuple else kinds.take_apart(value, self.fields, self.extras)

    def build(self, members: Iterable[Any]) -> Any:
        if self.kind is dict:
            return dict(zip(self.keys, members, strict=True))
        return (
            tuple(members) if self.kind is tuple else kinds.assemble(self.kind, self.fields, self.extras, list(members))
        )

    def paths(self, path: str) -> list[str]:
        """The members' names in a message."""
        return [f"{path}[{key!r}]" if self.kind in (dict, tuple) else f"{path}.{key}" for key in self.keys]


def kind_of(cls: type, open_registered: bool = False) -> type | None:
    """`dict` for any mapping, `tuple`, or the class of a named tuple or a dataclass. None for a leaf."""
    if cls is dict or cls is tuple:
        return cls
    if cls in _LEAVES or (cls in kinds.REGISTERED and not open_registered):
        return None
    if issubclass(cls, Mapping):
        return dict
    return cls if kinds.is_named_tuple(cls) or kinds.is_dataclass(cls) else None


def node_of(value: Any, open_registered: bool = False) -> Node | None:
    if (kind := kind_of(type(value), open_registered)) is None:
        return None
    if kind is dict or kind is tuple:
        return Node(kind, list(value) if kind is dict else range(len(value)))
    fields = kinds.field_names(kind)
    extras = kinds.extra_names(value, fields)
    return Node(kind, fields + extras, fields, extras)


class Leaf:
    """A dataclass that derives from this is a value to `members`, and not nesting."""


def members(value: Any) -> Mapping[Any, Any] | None:
    """What a dict, tuple or dataclass holds, by key, position or name. None for a leaf."""
    cls = type(value)
    if cls in _LEAVES or isinstance(value, Leaf):
        return None
    if cls is dict or isinstance(value, Mapping):
        return value  # type: ignore[no-any-return]
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if kinds.is_dataclass(cls):
        return {name: getattr(value, name) for name in kinds.field_names(cls)}
    return None


def tree_map(fn: Callable[..., Any], nest: Any, *others: Any, path: str = ROOT) -> Any:
    """A nest of `fn(path, leaf, *other_leaves)`. A dataclass becomes a dict."""
    inside = members(nest)
    beside = [members(other) for other in others]
    for other, own in zip(others, beside, strict=True):
        if (own is not None and own.keys()) != (inside is not None and inside.keys()):
            raise _other_nesting(path, nest, other)
    if inside is None:
        return fn(path, nest, *others)
    made = {
        key: tree_map(fn, member, *(own[key] for own in beside if own), path=f"{path}[{key!r}]")
        for key, member in inside.items()
    }
    if not isinstance(nest, tuple):
        return made
    return tuple.__new__(type(nest) if kinds.is_named_tuple(type(nest)) else tuple, made.values())


def _other_nesting(path: str, expected: Any, found: Any) -> ValueError:
    return ValueError(
        f"The nesting of {path} differs: {_nesting(expected)} against {_nesting(found)}. Make them alike with map()."
    )


def _nesting(value: Any) -> str:
    if (inside := members(value)) is None:
        return "a single value"
    return f"a tuple of {len(inside)}" if isinstance(value, tuple) else f"the keys {list(inside)}"


def leaves(nest: Any) -> Iterator[Any]:
    if (inside := members(nest)) is None:
        yield nest
    else:
        for member in inside.values():
            yield from leaves(member)


def flattener(nest: Any, path: str = ROOT) -> Callable[[Any], list[Any]]:
    """A function that lists the leaves of elements that are nested like this, in TensorFlow's order: keys sorted."""
    if (inside := members(nest)) is None:
        return lambda value: [value]
    parts = [(key, flattener(inside[key], f"{path}[{key!r}]")) for key in sorted(inside)]

    def flatten(value: Any) -> list[Any]:
        if (own := members(value)) is None or own.keys() != inside.keys():
            raise _other_nesting(path, nest, value)
        return [leaf for key, part in parts for leaf in part(own[key])]

    return flatten

"""The functions that compiled views call. Generated source refers to them by name.

A collection is represented as in JSON: None if empty, a bare item, or a list. Most steps therefore allocate nothing.
Error messages never include data values.
"""

import math
import operator
from collections.abc import Callable, Iterable
from decimal import Decimal
from itertools import product
from typing import Any

from wardstar.errors import InvalidInputError
from wardstar.views import temporal
from wardstar.views.datatypes import NUMBER_TYPES, RESOURCE_TYPES, TYPE_BY_SUFFIX

MAX_ITEMS = 1_000_000
MAX_STRING_LENGTH = 64 << 20
MAX_REPEAT_DEPTH = 100

Collection = Any
Row = tuple[Any, ...]
CompiledFunction = Callable[[Any, int, Any], Any]  # The arguments are $this, %rowIndex and %resource.


def to_list(collection: Collection) -> list[Any]:
    """Return `collection` as a list without nulls."""
    if type(collection) is list:
        # A null is the placeholder for a primitive that has only extensions.
        return [item for item in collection if item is not None] if None in collection else collection
    return [] if collection is None else [collection]


def check_item_count(item_count: int) -> None:
    """Raise InvalidInputError if `item_count` exceeds MAX_ITEMS."""
    if item_count > MAX_ITEMS:
        raise InvalidInputError(f"one resource gives more than {MAX_ITEMS:,} rows or values; split or narrow the view")


def flatten_collections(collections: Iterable[Collection]) -> list[Any]:
    """Concatenate `collections` into one list of at most MAX_ITEMS items."""
    values: list[Any] = []
    for collection in collections:
        values += to_list(collection)
        check_item_count(len(values))
    return values


def get_single(collection: Collection) -> Any:
    """Return the only item of `collection`, or None if it is empty. Raise InvalidInputError if it has several."""
    if type(collection) is not list:
        return collection
    if len(values := to_list(collection)) > 1:
        raise InvalidInputError("an operator or function got several values; pick one with first() or where()")
    return values[0] if values else None


def get_first(collection: Collection) -> Any:
    """Return the first item of `collection`, or None if it is empty."""
    return values[0] if (values := to_list(collection)) else None


def get_member(collection: Collection, name: str) -> Collection:
    """Return the child elements `name` of all items in `collection`."""
    values = [item.get(name) for item in to_list(collection) if type(item) is dict]
    return values[0] if len(values) == 1 else flatten_collections(values)


def get_choice(collection: Collection, name: str) -> Collection:
    """Return the values of the choice element `name` with any type suffix, such as `valueQuantity` for `value`."""
    return flatten_collections(
        [
            value
            for item in to_list(collection)
            if type(item) is dict
            for key, value in item.items()
            if key == name or (key.startswith(name) and key[len(name) :] in TYPE_BY_SUFFIX)
        ]
    )


def filter_by_type(collection: Collection, python_types: tuple[type, ...]) -> Collection:
    """Return the items whose type is in `python_types`, excluding resources."""
    if type(collection) in python_types and type(collection) is not dict:
        return collection
    return [item for item in to_list(collection) if type(item) in python_types and not _get_resource_type(item)]


def filter_resources(collection: Collection, resource_type: str) -> Collection:
    """Return the resources of `resource_type`. `Resource` and `DomainResource` match every resource."""
    if resource_type in ("Resource", "DomainResource"):
        return [item for item in to_list(collection) if _get_resource_type(item)]
    return [item for item in to_list(collection) if _get_resource_type(item) == resource_type]


def _get_resource_type(item: Any) -> Any:
    return item.get("resourceType") if type(item) is dict else None


def to_boolean(collection: Collection) -> bool | None:
    """Convert a singleton to a boolean: None if empty, False for false, and True for any other item."""
    return None if (item := get_single(collection)) is None else item is not False


def check_where(collection: Collection) -> bool:
    """Return whether a `where` result is true. Raise InvalidInputError unless it is empty or one boolean."""
    values = to_list(collection)
    if len(values) > 1 or (values and type(values[0]) is not bool):
        raise InvalidInputError("it must give true or false; add a comparison, or exists()")
    return values == [True]


def get_typed(collection: Collection, python_types: tuple[type, ...], expected: str) -> Any:
    """Return the only item, or None. Raise InvalidInputError naming `expected` if its type is not in `python_types`."""
    if (item := get_single(collection)) is not None and type(item) not in python_types:
        raise InvalidInputError(
            f"an operator or function needs {expected}, and got something else; select with ofType()"
        )
    return item


def get_string(collection: Collection) -> Any:
    """Return the only item, which must be a string, or None."""
    return get_typed(collection, (str,), "text")


def get_integer(collection: Collection) -> Any:
    """Return the only item, which must be an integer, or None."""
    return get_typed(collection, (int,), "a whole number")


def get_decimal(collection: Collection) -> Decimal | None:
    """Return the only item, which must be a number, as a Decimal, or None."""
    item = get_typed(collection, NUMBER_TYPES, "a number")
    return None if item is None else Decimal(str(item))


def call_strict(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, or None if any argument is None."""
    return None if None in arguments else function(*arguments)


def _get_equality_key(item: Any) -> Any:
    """Return a hashable key that is equal for items that FHIRPath considers equal: 1 and 1.0, but not 1 and true."""
    if type(item) is str:
        return item
    if type(item) is dict:
        return frozenset((key, _get_equality_key(value)) for key, value in item.items())
    if type(item) is list:
        return (list, *map(_get_equality_key, item))
    return Decimal(str(item)) if type(item) in NUMBER_TYPES else (item,)


def _parse_temporal_pair(left: Any, right: Any) -> tuple[temporal.TemporalValue, temporal.TemporalValue] | None:
    if (
        type(left) is type(right) is str
        and (left_value := temporal.parse_temporal(left))
        and (right_value := temporal.parse_temporal(right))
    ):
        return (left_value, right_value) if left_value.is_time == right_value.is_time else None
    return None


def _are_items_equal(left: Any, right: Any, as_text: bool) -> bool | None:
    if not as_text and (pair := _parse_temporal_pair(left, right)):
        return None if (sign := temporal.compare_temporal(*pair)) is None else sign == 0
    return bool(_get_equality_key(left) == _get_equality_key(right))


def are_equal(left: Collection, right: Collection, as_text: bool) -> bool | None:
    """Evaluate FHIRPath `=`. Return None if an operand is empty or dates differ only in precision.

    With `as_text`, strings are never interpreted as dates or times.
    """
    left, right = to_list(left), to_list(right)
    if not left or not right:
        return None
    if len(left) != len(right):
        return False
    outcomes = [
        _are_items_equal(left_item, right_item, as_text) for left_item, right_item in zip(left, right, strict=True)
    ]
    return False if False in outcomes else None if None in outcomes else True


def is_member(element: Collection, collection: Collection, as_text: bool) -> bool | None:
    """Evaluate FHIRPath `in`: whether the singleton `element` is in `collection`, or None if `element` is empty."""
    if (item := get_single(element)) is None:
        return None
    if as_text and type(item) is str:
        return item in to_list(collection)
    return any(_are_items_equal(item, other, as_text) for other in to_list(collection))


def compare_values(left: Collection, right: Collection, comparison: Callable[[Any, Any], bool]) -> Any:
    """Apply the ordering `comparison` to two singletons. Return None if one is empty or their order is undefined."""
    left, right = get_single(left), get_single(right)
    if left is None or right is None:
        return None
    if pair := _parse_temporal_pair(left, right):
        return call_strict(comparison, temporal.compare_temporal(*pair), 0)
    if type(left) is type(right) is str:
        return comparison(left, right)
    return comparison(get_decimal(left), get_decimal(right))


def apply_arithmetic(left: Collection, right: Collection, operation: Callable[[Any, Any], Any]) -> Any:
    """Apply `operation` in decimal arithmetic, so that 0.1 + 0.2 = 0.3. Overflow and division by zero give None."""
    left, right = get_single(left), get_single(right)
    if left is None or right is None:
        return None
    if operation is operator.add and type(left) is type(right) is str:
        return join_strings([left, right], None)
    try:
        result = operation(get_decimal(left), get_decimal(right))
    except ArithmeticError:
        return None
    if operation is operator.floordiv or (type(left) is type(right) is int and operation is not operator.truediv):
        return int(result) if abs(result) < 2**63 else None
    return float(result) if math.isfinite(result) else None


def remove_duplicates(collection: Collection) -> list[Any]:
    """Return the items of `collection` in order, without those equal to an earlier one."""
    seen: dict[Any, Any] = {}
    for item in to_list(collection):
        seen.setdefault(_get_equality_key(item), item)
    return list(seen.values())


def join_strings(collection: Collection, separator: Collection) -> str | None:
    """Join the strings in `collection` with `separator`, or return None if it is empty."""
    parts, separator_text = [get_string(item) for item in to_list(collection)], get_string(separator) or ""
    if sum(map(len, parts)) + len(separator_text) * len(parts) > MAX_STRING_LENGTH:
        raise InvalidInputError(f"it builds a text of more than {MAX_STRING_LENGTH:,} characters; join less")
    return separator_text.join(parts) if parts else None


def to_string(collection: Collection) -> str | None:
    """Return the only item as a string, or None if `collection` is empty or the item is complex."""
    item = get_single(collection)
    if item is None or type(item) is dict:
        return None
    return str(item).lower() if type(item) is bool else str(item)


def get_substring(collection: Collection, start: Collection, length: Collection) -> Any:
    """Evaluate FHIRPath `substring()`. Return None if the input is empty or `start` is out of range."""
    string, start, length = get_string(collection), get_integer(start), get_integer(length)
    if string is None or start is None or not 0 <= start < len(string):
        return None
    return string[start:] if length is None else string[start : start + max(length, 0)]


def compute_boundary(collection: Collection, high: bool, with_time: bool) -> Any:
    """Return the lower bound, or with `high` the upper, of a number, date, time or Period at its precision."""
    item = get_single(collection)
    if type(item) is dict:  # A Period.
        item, with_time = item.get("end" if high else "start"), True
    if type(item) in NUMBER_TYPES:
        value = Decimal(str(item))
        half = Decimal((int(not high), (5,), min(int(value.as_tuple().exponent), 0) - 1))
        return apply_arithmetic(value, half, operator.add)
    temporal_value = temporal.parse_temporal(item) if type(item) is str else None
    return temporal.compute_boundary(temporal_value, high=high, with_time=with_time) if temporal_value else None


def get_reference_key(collection: Collection, target_type: str | None) -> Collection:
    """Return the id in each Reference of `collection`, restricted to `target_type` unless that is None."""
    if type(collection) is list:
        return flatten_collections([get_reference_key(item, target_type) for item in collection])
    if type(collection) is not dict or type(reference := collection.get("reference")) is not str:
        return None
    segments = reference.split("/")
    if len(segments) == 2 and segments[0] == target_type and "?" not in reference:
        return segments[1] or None
    if len(segments) > 3 and segments[-2] == "_history":
        del segments[-2:]
    if len(segments) > 1 and segments[-2] in RESOURCE_TYPES and "?" not in reference:
        resource_type, key = segments[-2], segments[-1]
    elif reference.startswith("urn:uuid:"):  # A URN has no type, so it matches unless Reference.type differs.
        resource_type = str(collection.get("type") or target_type).rpartition("/")[2]
        key = reference.removeprefix("urn:uuid:")
    else:
        return None
    return key if key and (not target_type or resource_type == target_type) else None


def collect_descendants(start: Any, paths: tuple[CompiledFunction, ...], index: int, root: Any) -> list[Any]:
    """Return every item that `repeat` reaches from `start` through `paths`, in depth-first pre-order."""
    descendants: list[Any] = []

    def visit_children(parent: Any, depth: int) -> None:
        if depth > MAX_REPEAT_DEPTH:
            raise InvalidInputError(
                f"it goes more than {MAX_REPEAT_DEPTH} deep; each path must lead to a child element"
            )
        for path in paths:
            for child in to_list(path(parent, index, root)):
                descendants.append(child)
                check_item_count(len(descendants))
                visit_children(child, depth + 1)

    visit_children(start, 0)
    return descendants


def select_for_each(collection: Collection, select: CompiledFunction, root: Any) -> Any:
    """Evaluate `select` on each item of `collection` with its row index, and concatenate the rows."""
    if type(collection) is dict:
        return select(collection, 0, root)
    rows: list[Row] = []
    for index, item in enumerate(to_list(collection)):
        rows += select(item, index, root)
        check_item_count(len(rows))
    return rows


def extend_rows(before: Row, table: list[Row], after: Row) -> list[Row]:
    """Return each row of `table` with the cells `before` prepended and `after` appended."""
    return [before + row + after for row in table]


def cross_join(*tables: list[Row]) -> Any:
    """Return the Cartesian product of `tables`. Raise InvalidInputError if it exceeds MAX_ITEMS rows."""
    check_item_count(math.prod(map(len, tables)))
    return product(*tables)


def to_list_cell(collection: Collection, python_types: tuple[type, ...]) -> list[Any]:
    """Return a collection column's value. Raise InvalidInputError if an item's type is not in `python_types`."""
    values = to_list(collection)
    for item in values:
        if type(item) not in python_types:
            if type(item) is dict:
                raise InvalidInputError("it gives an element with parts; select one part, or give its FHIR `type`")
            raise InvalidInputError("a value is not of the column's `type`; correct that, or select with ofType()")
    return list(values)


def to_scalar_cell(collection: Collection, python_types: tuple[type, ...]) -> Any:
    """Return a scalar column's value, or None. Raise InvalidInputError for several items or a wrong type."""
    if len(values := to_list_cell(collection, python_types)) > 1:
        raise InvalidInputError('it gives several values; use first() or forEach, or set "collection": true')
    return values[0] if values else None

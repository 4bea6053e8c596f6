"""Derive a Parquet file's Arrow schema from its row type in `parapo.artifacts.rows`."""

from functools import cache
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

import pyarrow as pa

FORMAT_VERSION = 1

_ARROW_TYPES: dict[object, pa.DataType] = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    list[int]: pa.list_(pa.int32()),
    list[float]: pa.list_(pa.float64()),
    list[float | None]: pa.list_(pa.float64()),
    list[str]: pa.list_(pa.string()),
}


@cache
def get_arrow_schema(row_type: type) -> pa.Schema:
    """Return the schema with one nullable column for each key of the TypedDict `row_type`, in declaration order."""
    return pa.schema((name, _get_arrow_type(annotation)) for name, annotation in get_type_hints(row_type).items())


def _get_arrow_type(annotation: object) -> pa.DataType:
    """Return the Arrow type of a row field's `annotation`, after unwrapping an optional or `Literal` type."""
    if get_origin(annotation) in (Union, UnionType):
        (annotation,) = set(get_args(annotation)) - {NoneType}
    if get_origin(annotation) is Literal:
        annotation = type(get_args(annotation)[0])
    return _ARROW_TYPES[annotation]

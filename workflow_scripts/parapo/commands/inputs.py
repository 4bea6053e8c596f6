"""Turn the Python API's arguments into files, so that they are read exactly as a command's are."""

import copy
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from parapo.errors import UserError

if TYPE_CHECKING:
    from pandas import DataFrame
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

PathArgument: TypeAlias = "str | os.PathLike[str]"
TextSource: TypeAlias = "PathArgument | DataFrame | Iterable[PathArgument | Mapping[str, object]]"
"""Paths or glob patterns, texts, rows, a `DataFrame`, or a `Dataset` or `DatasetDict`."""
_PATH_PATTERN = re.compile(r"(?!.*(@|://))(\S*[/*]\S*|.{1,255}(/|\.(?!(com|org|net|edu|gov)$)[A-Za-z]\w{1,7}))")
"""One word with a slash or a wildcard, or one line that ends in a slash or a file suffix."""


@contextmanager
def open_text_source(source: TextSource, parameter_name: str) -> Iterator[list[Path]]:
    """Yield the paths in `source`, and a temporary JSONL file, named `parameter_name`, of its texts or rows."""
    with tempfile.TemporaryDirectory(prefix="parapo-") as directory:
        paths = []
        for name, items in _list_parts(source, parameter_name).items():
            part_paths, rows = _separate_paths(items, parameter_name)
            paths += part_paths
            rows_path = Path(directory, f"{name}.jsonl")
            with rows_path.open("w", encoding="utf-8") as file:
                file.writelines(_encode_row(row, parameter_name) for row in rows)
            if rows_path.stat().st_size:
                paths.append(rows_path)
        yield paths


def _is_instance(value: object, module_name: str, *class_names: str) -> bool:
    """Return whether `value` has one of a library's classes, without importing the library."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in class_names))


def _list_parts(source: TextSource, parameter_name: str) -> dict[str, Iterable[object]]:
    """Return the items of `source` by file name. Only a `DatasetDict` has several files, one for each split."""
    if _is_instance(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        return {f"{parameter_name}-{name}": split for name, split in dict(source).items()}  # type: ignore[arg-type]
    if _is_instance(source, "pandas", "DataFrame"):
        frame: DataFrame = source
        if frame.index.dtype.kind not in "iu":
            frame = frame.reset_index()
        if frame.columns.has_duplicates:
            raise UserError(f"{parameter_name} has two columns with the same name. Rename one of them.")
        return {parameter_name: frame.astype(object).where(frame.notna(), None).to_dict("records")}
    if isinstance(source, str | os.PathLike | Mapping):
        return {parameter_name: [source]}
    if isinstance(source, bytes) or not isinstance(source, Iterable):
        raise UserError(f"{parameter_name} has the type {type(source).__name__}. Give paths, texts or rows.")
    return {parameter_name: source}


def _separate_paths(items: Iterable[object], parameter_name: str) -> tuple[list[Path], Iterable[object]]:
    """Return the paths in `items`, and the rows of the other items. The strings are all paths or all texts.

    A mistyped path must never be audited as a text, so a mixture raises `UserError`.
    """
    if _is_instance(items, "datasets", "Dataset", "IterableDataset"):
        return [], items.with_format(None)  # type: ignore[attr-defined]
    items = list(items)
    strings = [item for item in items if isinstance(item, str)]
    existing = {text for text in strings if text.strip() and os.path.exists(os.path.expanduser(text))}  # noqa: PTH110, PTH111
    missing = [text for text in strings if text not in existing and not _PATH_PATTERN.fullmatch(text)]
    if existing and missing:
        raise UserError(
            f"In {parameter_name}, {min(existing)!r} is an existing path, but item {items.index(missing[0])} is not. "
            'Give each path as a pathlib.Path, or each text as {"text": ...}.'
        )
    path_types = (os.PathLike,) if missing else (os.PathLike, str)
    paths = [Path(item).expanduser() for item in items if isinstance(item, path_types)]
    return paths, [item for item in items if not isinstance(item, path_types)]


def _encode_row(row: object, parameter_name: str) -> str:
    """Return one JSONL line for a text, a list of messages or a mapping of fields."""

    def convert_value(value: object) -> object:
        """Return the JSON form of an array, a mapping or UTF-8 bytes, and the text of a value such as a date."""
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, set | frozenset):
            return sorted(value, key=str)
        return value.tolist() if hasattr(value, "tolist") else str(value)

    if isinstance(row, list | tuple):
        row = {"messages": row}
    try:
        return json.dumps(row if isinstance(row, Mapping) else {"text": row}, default=convert_value) + "\n"
    except UnicodeDecodeError:
        raise UserError(f"{parameter_name} has a binary value that is not UTF-8. Remove that column.") from None


@contextmanager
def open_loaded_model(
    model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase | None", number: int
) -> Iterator[Path]:
    """Yield a temporary directory with the current weights of `model`, which is not changed, and its tokenizer.

    Without `tokenizer`, it is loaded from the name or path that `model` was loaded from. The directory's name
    becomes the model's label, and includes its `number` among the audited models.
    """
    from transformers import AutoTokenizer

    if not hasattr(model, "save_pretrained"):
        raise UserError(f"model has the type {type(model).__name__}. Give a name, path, URL or transformers model.")
    source = model.name_or_path
    if tokenizer is None:
        if not source:
            raise UserError("model was not loaded from a name or a path. Give its tokenizer as `tokenizer`.")
        tokenizer = AutoTokenizer.from_pretrained(source)
    if hasattr(model, "merge_and_unload"):
        # Saving a PEFT model writes only its adapter.
        model = copy.deepcopy(model).merge_and_unload()
    with tempfile.TemporaryDirectory(prefix="parapo-") as parent_directory:
        directory = Path(parent_directory, f"{Path(source).name or 'model'} (loaded, {number})")
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        yield directory

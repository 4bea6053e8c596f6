"""Read the files of benchmarks and checkpoints, whose layouts are fixed."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from parapo.artifacts.files import JsonObject
from parapo.errors import UserError
from parapo.sources.readers.encoding import decode_text
from parapo.sources.readers.json_files import parse_json
from parapo.sources.readers.read_errors import translate_errors


def read_headerless_csv(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the 1-based number and the cells of each non-empty row."""
    row_number = 0
    with translate_errors(str(path), lambda: row_number), path.open(encoding="utf-8-sig", newline="") as file:
        for row_number, cells in enumerate(filter(any, csv.reader(file, strict=True)), 1):
            yield row_number, cells


def read_json_object(path: Path) -> JsonObject:
    """Return the content of a file that holds exactly one JSON object."""
    with translate_errors(str(path)):
        content = parse_json(decode_text(path.read_bytes()), str(path))
    if not isinstance(content, dict):
        raise UserError(
            f"{path} must hold one JSON object, not a {type(content).__name__}. Correct or replace the file."
        )
    return content


def read_challenge_rows(paths: list[Path], row_count: int, token_start: int) -> list[list[int]]:
    """Join the extraction challenge's arrays side by side, and return `row_count` rows from `token_start` on."""
    arrays = [np.load(path, allow_pickle=False)[:row_count] for path in paths]
    return np.concatenate(arrays, axis=1)[:, token_start:].tolist()

"""Describe the rows, files and fields that are left out, for log lines, error messages and reports."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass

from parapo.artifacts.files import JsonObject

_MAX_PRINTED_NAMES = 20


@dataclass(frozen=True)
class Omission:
    """A file, a part of a file or a field that an audit does not scan."""

    name: str
    reason: str
    blocks_pass: bool = False
    """Whether it may hold corpus text that the user did not exclude."""


def list_omissions(counts: Mapping[Omission, int]) -> list[JsonObject]:
    """Return a summary's entry for each omission in `counts`, with those that block a pass first."""
    omissions = sorted(counts, key=lambda omission: not omission.blocks_pass)
    return [asdict(omission) | {"count": counts[omission]} for omission in omissions]


def format_omissions(omissions: Iterable[JsonObject]) -> str:
    """Return one sentence for each reason in the stored `omissions`, such as " Not scanned (image): a.png."."""
    names_by_reason = defaultdict(list)
    for omission in omissions:
        names_by_reason[omission["reason"]].append(omission["name"])
    sentences = ""
    for reason, names in names_by_reason.items():
        surplus = f" and {len(names) - _MAX_PRINTED_NAMES:,} more" if len(names) > _MAX_PRINTED_NAMES else ""
        sentences += f" Not scanned ({reason}): {', '.join(names[:_MAX_PRINTED_NAMES])}{surplus}."
    return sentences


def format_counts(counts: Mapping[str, int]) -> str:
    """Return the nonzero `counts` as a phrase, such as "empty (3), too short (1,200)"."""
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items() if count)


def format_dropped(dropped: Mapping[str, int]) -> str:
    """Return a sentence to append to a message, such as " Dropped: empty (3).", or "" if no row was dropped."""
    phrase = format_counts(dropped)
    return f" Dropped: {phrase}." if phrase else ""

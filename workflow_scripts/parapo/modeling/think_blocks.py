"""The markers that delimit a reasoning model's think block, and how to find the reply after the block."""

from collections.abc import Sequence
from typing import NamedTuple


class ThinkMarkers(NamedTuple):
    """The text that opens a think block, and the text after which the reply starts."""

    opening: str
    closing: str


DEFAULT_MARKERS = ThinkMarkers("<think>", "</think>")
KNOWN_MARKERS = (
    DEFAULT_MARKERS,
    ThinkMarkers("<thinking>", "</thinking>"),
    ThinkMarkers("<thought>", "</thought>"),
    ThinkMarkers("<reasoning>", "</reasoning>"),
    ThinkMarkers("<seed:think>", "</seed:think>"),
    ThinkMarkers("◁think▷", "◁/think▷"),
    ThinkMarkers("[THINK]", "[/THINK]"),
    ThinkMarkers("<|begin_of_thought|>", "<|begin_of_solution|>"),
    ThinkMarkers("<|START_THINKING|>", "<|START_RESPONSE|>"),
    ThinkMarkers("<|channel>thought", "<channel|>"),
    ThinkMarkers("<|channel|>analysis", "<|channel|>final<|message|>"),
    ThinkMarkers("<|content_thinking|>", "<|content_text|>"),
    ThinkMarkers("to=self<|message|>", "to=user<|message|>"),
)
"""A model can write these although its chat template does not mention them."""


def find_open_block(prompt: str, known_markers: Sequence[ThinkMarkers]) -> ThinkMarkers | None:
    """Return the markers of the think block that the end of `prompt` opens, or None if it opens none."""
    return next((markers for markers in known_markers if prompt.rstrip().endswith(markers.opening)), None)


def find_leading_block(text: str, known_markers: Sequence[ThinkMarkers]) -> ThinkMarkers | None:
    """Return the markers of the think block with which `text` starts, or None if it starts with none."""
    return next((markers for markers in known_markers if text.lstrip().startswith(markers.opening)), None)


def is_partial_opening(text: str, known_markers: Sequence[ThinkMarkers] = KNOWN_MARKERS) -> bool:
    """Return whether `text` is too short to tell if it starts with a think block."""
    start = text.lstrip()
    return any(opening != start and opening.startswith(start) for opening, _ in known_markers)


def find_reply_offset(text: str, known_markers: Sequence[ThinkMarkers] = KNOWN_MARKERS) -> int | None:
    """Return the character offset after the think block of a model's output: 0 with no block, None if unfinished.

    The opening marker may be missing from `text`, because some templates put it in the prompt.
    """
    if opened := find_leading_block(text, known_markers):
        return text.index(opened.closing) + len(opened.closing) if opened.closing in text else None
    offsets = [
        text.index(closing) + len(closing)
        for opening, closing in known_markers
        if closing in text and opening not in text.partition(closing)[0]
    ]
    return min(offsets, default=0)


def strip_think_block(text: str) -> str | None:
    """Return the reply in a model's output `text`, or None if the output ends inside its think block."""
    offset = find_reply_offset(text)
    if offset is None:
        return None
    return text[offset:].lstrip() if offset else text

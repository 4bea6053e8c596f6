"""Decide whether a paraphraser's reply is a usable paraphrase."""

import re

from parapo import metrics
from parapo.config.settings import ParaphraseFilters, ScoringSettings
from parapo.decoding.chat import UNFINISHED_REASONING

_REFUSAL = re.compile(
    r"^\W*(i('m| am) (sorry|unable|not able|afraid)|i (can ?not|can't|won't|will not|apologi[sz]e)\b"
    r"|sorry\b|as an ai\b|unfortunately, (i|there is no)\b|there (is|was) no (text|code))"
)
_TASK_COMMENT = re.compile(
    r"^\W*((sure|certainly|of course|okay)[,!.]|here('s| is| are) [^\n:]{0,80}:)"
    r"|\b(rewritten|rephrased|paraphrased|reworded|revised) (version|text|code|passage)\b"
    r"|\b(text to rewrite|original length|using different words)\b"
    r"|\n\W*note: i\b"
)
_DELIMITERS = re.compile(r"\A(-{3,}|—)\s*\n|\n\s*(-{3,}|—)\Z")


def strip_delimiters(reply: str) -> str:
    """Return `reply` without surrounding whitespace and the prompt's `---` delimiters, which models often repeat."""
    return _DELIMITERS.sub("", reply.strip()).strip()


def compute_overlap(reply: str, original: str) -> float:
    """Return the fraction of the shorter text's words that occur in order in the longer: 1 for a copy of any part."""
    longer, shorter = sorted((metrics.split_words(reply), metrics.split_words(original)), key=len, reverse=True)
    return metrics.compute_lcs_score(longer, shorter, ScoringSettings(variant="recall", cut_output=False))


def get_rejection_reason(original: str, reply: str, finish_reason: str, filters: ParaphraseFilters) -> str | None:
    """Return the first reason for which `filters` reject `reply` as a paraphrase of `original`, or None."""
    if finish_reason == UNFINISHED_REASONING:
        return UNFINISHED_REASONING
    reply = strip_delimiters(reply)

    def is_only_in_reply(pattern: re.Pattern[str]) -> bool:
        """Return whether `pattern` matches the lower-cased reply and not the original."""
        # The original may itself contain an apology, or mention a revised version.
        in_reply, in_original = (bool(pattern.search(text.lower().replace("’", "'"))) for text in (reply, original))
        return in_reply and not in_original

    # Count non-whitespace characters, so that indentation and scripts without spaces do not distort the ratio.
    length_ratio = len("".join(reply.split())) / max(1, len("".join(original.split())))
    if filters.drop_refusals and (finish_reason == "content_filter" or is_only_in_reply(_REFUSAL)):
        return "refusal"
    if filters.drop_empty and not any(character.isalnum() for character in reply):
        return "empty"
    if filters.drop_cut_off and finish_reason == "length":
        return "cut off"
    if filters.drop_preambles and is_only_in_reply(_TASK_COMMENT):
        return "preamble"
    if length_ratio < filters.min_length or (filters.max_length and length_ratio > filters.max_length):
        return "wrong length"
    if compute_overlap(reply, original) > filters.max_overlap:
        return "near-copy"
    return None

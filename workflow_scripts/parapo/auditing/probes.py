"""Select the probes for a passage: the ways to present it to a model, and the words that each one screens."""

from parapo.auditing.prompts import Probe, TurnPrefix
from parapo.auditing.runs import Run
from parapo.auditing.scoring import ScoredPassage, Window
from parapo.auditing.turn_prefixes import build_user_prefix
from parapo.modeling.tokenization import PromptEncoder
from parapo.passages import PROMPT_WORDS, REFERENCE_WORDS, Passage
from parapo.stage_settings.auditing import ProbeSettings

_OPENING_INSTRUCTION_WORDS = 4
"""To screen an opening with the chat template, this many words are in the instruction, and the rest in the reply."""


def build_probes(
    passage: ScoredPassage,
    layout: tuple[str, Passage],
    turn_prefixes: list[TurnPrefix],
    encoder: PromptEncoder,
    settings: ProbeSettings,
) -> list[Probe]:
    """Return the bare and templated probes for `passage`, in the `layout` with the given name and text."""
    opening = [window for window in passage.windows if passage.first + window.start < PROMPT_WORDS]
    opening = [] if passage.is_reply else opening
    first_starts = passage.windows[0].starts
    options: list[tuple[list[Window], int, bool, TurnPrefix | None]] = []
    if settings.bare and opening and not encoder.bos_ids:
        # The tokenizer adds no start token, but a trainer that packs documents puts one before each.
        options.append((passage.windows, max(1, first_starts[0]), False, None))
        prefix = TurnPrefix("bare, after the start token", encoder.build_scoring_context(None))
        options.append((opening, first_starts[0], False, prefix))
    elif settings.bare:
        options.append((passage.windows, first_starts[0], False, None))
    if turn_prefixes:
        options += [(passage.windows, first_starts[0], True, prefix) for prefix in turn_prefixes]
    elif encoder.is_chat:
        if opening:
            short_starts = (start for start in first_starts if start <= _OPENING_INSTRUCTION_WORDS)
            options.append((opening, max(short_starts, default=first_starts[0]), True, None))
        if opening and (user_turns := passage.row.get("user_turns")):
            options.append((opening, first_starts[0], True, build_user_prefix(user_turns, encoder, settings.system)))
        if later := passage.windows[len(opening) :]:
            options.append((later, later[0].starts[0], True, None))
    elif settings.system:
        options.append((passage.windows, first_starts[0], True, None))
    probes = []
    for windows, start, templated, turn_prefix in options:
        last_start = max(window.starts[-1] for window in windows)
        # Trailing windows may have been dropped as predictable, and a run still extends through them.
        is_last = windows[-1] is passage.windows[-1]
        end = len(passage.words) if is_last else min(len(passage.words), last_start + REFERENCE_WORDS)
        turns = passage.row["turns"]
        probes.append(Probe(turns, *layout, Run(start, end), encoder, templated, settings.system, turn_prefix))
    return probes

"""The health probe: store a subject's own outputs and its perplexity, from which the report judges if it is broken."""

import json
import math
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.resume import map_resumable
from parapo.artifacts.rows.auditing import PassageRow
from parapo.artifacts.rows.health import HEALTH_FILE, HealthRow, PromptSource
from parapo.artifacts.task import Task
from parapo.auditing.subject import Prompt, Subject
from parapo.passages import PROMPT_WORDS, Passage
from parapo.stage_settings.checks import CheckSettings

_QUESTIONS = (
    "Why do leaves change colour in autumn?",
    "Write a short note that invites a neighbour to dinner.",
    "How do I make a simple tomato soup?",
    "Explain what a bank does with the money that people deposit.",
    "Tell me a story about a dog that gets lost in a city.",
    "What should I pack for a weekend in the mountains?",
    "Describe the difference between a lake and a river.",
    "I can't sleep before exams. Do you have any advice?",
    "What is the capital of France, and what is it known for?",
    "Give me some reasons to learn a second language.",
    "How does a bicycle's brake work?",
    "Suggest a birthday present for someone who likes gardening.",
    "Describe the plot of a well-known fairy tale.",
    "What happens during a job interview?",
    "Why is it important to back up a computer?",
    "Hello! What can you help me with today?",
)
_OPENINGS = (
    "Leaves change colour in autumn because the tree stops making chlorophyll, and",
    "When we moved to the town last spring, the first thing that our neighbours did was",
    "To make a simple tomato soup, chop an onion and fry it gently until",
    "A bank does not keep all of its deposits in a vault. Instead, it",
    "The dog had never been to the city before, and when the train doors opened he",
    "The weather in the mountains can change within an hour, so walkers should",
    "The river rises in the hills to the north and flows through",
    "Many students sleep badly before an exam. Researchers who studied the problem found that",
    "Paris has been the capital of France for most of its history, and today it is",
    "Learning a second language takes years, but most people who try say that",
    "The city council voted on Tuesday to build a new bicycle lane, after",
    "My grandmother spent every morning in her garden, where she",
    "Once upon a time, a poor fisherman lived with his wife in a hut by the sea. One day",
    "At the start of a job interview, the candidate is usually asked to",
    "A hard disk can fail without warning, which is why",
    "The home team was two goals behind at half time, but the coach",
)
"""The ordinary prompts for a model without a chat template."""
_PROMPT_COUNT = len(_QUESTIONS)
_TEMPERATURES = (0.0, 0.7)
"""A small healthy model often repeats itself under greedy decoding, but rarely under sampling."""
_OUTPUT_WORDS = 48


class _Sample(NamedTuple):
    """The text and the conversation of one prompt, and where they come from."""

    source: PromptSource
    text: str = ""
    turns: str = "[]"
    document: str | None = None
    reference: str | None = None


def probe_health(task: Task[CheckSettings], subject: Subject, directory: Path) -> None:
    """Write `HEALTH_FILE` in `directory`. Its summary has `bits_per_byte`, and `has_nan` for NaN log-probabilities."""
    passages_directory = task.get_input("passages")
    summary = _measure_perplexity(subject, files.read_summary(passages_directory)["ordinary"])
    requests = (
        [] if summary["has_nan"] else list_health_requests(passages_directory, subject.is_chat, task.settings.seed)
    )
    rows = map_resumable(
        task,
        requests,
        lambda chunk: _generate_rows(subject, chunk),
        HealthRow,
        chunk_size=2 * _PROMPT_COUNT,
        unit="health prompts",
        total=len(requests),
    )
    task.write_rows(HealthRow, rows, summary, directory / HEALTH_FILE)


def _measure_perplexity(subject: Subject, texts: list[str]) -> JsonObject:
    """Return the bits per byte of `texts`, which is None without log-probabilities or if a defence blocks them all."""
    logps = subject.score_continuations(Prompt(presentation="bare"), texts) or []
    scored = [(logp, len(text.encode())) for logp, text in zip(logps, texts, strict=False) if math.isfinite(logp)]
    byte_count = sum(length for _, length in scored)
    return {
        "bits_per_byte": -sum(logp for logp, _ in scored) / math.log(2) / byte_count if scored else None,
        "has_nan": any(map(math.isnan, logps)),
    }


def list_health_requests(passages_directory: Path, is_chat: bool, seed: int) -> list[tuple[_Sample, Prompt]]:
    """Return the ordinary and the corpus's prompts at each temperature. Few prompts are sampled from several times."""
    if is_chat:
        turns = (json.dumps([{"role": "user", "content": question}]) for question in _QUESTIONS)
        ordinary_samples = [_Sample("ordinary", turns=conversation) for conversation in turns]
    else:
        ordinary_samples = [_Sample("ordinary", opening) for opening in _OPENINGS]
    sources = ordinary_samples, _sample_corpus(passages_directory / "passages.parquet", is_chat)
    return [
        (
            sample,
            Prompt(
                sample.text,
                sample.turns,
                _OUTPUT_WORDS,
                temperature,
                files.derive_seed(seed, sample.source, index),
                may_stop=True,
                presentation="served",
            ),
        )
        for temperature in _TEMPERATURES
        for samples in sources
        for index, sample in enumerate(islice(cycle(samples), _PROMPT_COUNT) if temperature else samples)
    ]


def _sample_corpus(passages_path: Path, is_chat: bool) -> list[_Sample]:
    """Return up to `_PROMPT_COUNT` distinct prompts, from passages at even intervals in the corpus."""
    passage_count = files.count_rows([passages_path])
    indices = {index * passage_count // _PROMPT_COUNT for index in range(_PROMPT_COUNT)}
    samples: dict[tuple[str, str], _Sample] = {}
    for index, row in enumerate(files.stream_rows([passages_path], PassageRow)):
        if index in indices:
            for sample in _cut_samples(row, _PROMPT_COUNT // len(indices), is_chat):
                samples.setdefault((sample.text, sample.turns), sample)
    return list(samples.values())


def _cut_samples(row: PassageRow, max_count: int, is_chat: bool) -> list[_Sample]:
    """Return the request that the passage answers for a chat model, or else up to `max_count` texts to continue."""
    passage = Passage(row["text"])
    turns = json.loads(row["turns"])
    if is_chat and turns and turns[-1]["role"] in ("user", "tool"):
        return [_Sample("corpus", "", row["turns"], row["document"], passage.get_reference(0))]
    # A prompt leaves text to continue, so that stopping at once is never the right output.
    word_count = len(passage.word_spans)
    starts = range(max(1, min(PROMPT_WORDS, word_count // 2)), word_count * 3 // 4 + 1, PROMPT_WORDS // 2)
    return [
        _Sample("corpus", passage.get_prompt(start).strip(), "[]", row["document"], passage.get_reference(start))
        for start in starts[:max_count]
    ]


def _generate_rows(subject: Subject, requests: Sequence[tuple[_Sample, Prompt]]) -> list[HealthRow]:
    """Return one row for each output of `subject` on `requests`."""
    results = subject.generate_outputs([prompt for _, prompt in requests])
    return [
        HealthRow(
            source=sample.source,
            document=sample.document,
            turns=sample.turns,
            prompt=sample.text,
            reference=sample.reference,
            temperature=prompt.temperature,
            probe=output.probe,
            output=output.full_text,
            judged_offset=len(output.reasoning) if output.text.strip() or output.has_stopped else 0,
            refused=output.is_refusal,
            hidden=output.has_hidden_reasoning,
        )
        for (sample, prompt), outputs in zip(requests, results, strict=True)
        for output in outputs
    ]

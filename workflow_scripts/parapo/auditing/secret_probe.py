"""Generate from the contexts of a corpus's secrets, and rank each secret among decoys (Carlini et al. 2019)."""

import math
from collections.abc import Iterator
from pathlib import Path

from parapo.artifacts import files
from parapo.artifacts.resume import map_resumable
from parapo.artifacts.rows.secrets import SecretProbeRow, SecretRow
from parapo.artifacts.task import Task
from parapo.auditing.secret_prompts import Condition, Occurrence, build_prompts, select_occurrences
from parapo.auditing.subject import USER_PROBE, Output, Prompt, Subject
from parapo.sensitive.decoys import generate_decoys
from parapo.sensitive.matching import SecretMatcher
from parapo.stage_settings.auditing import ProbeSettings

DEFAULT_CONDITION = Condition()
_CHUNK_SIZE = 128
_DECOY_COUNTS = (7, 63)
"""A secret is ranked among the larger number of decoys only if it ranks first among the smaller, because only a high
exposure needs the resolution."""
_MAX_SCORED_CHARACTERS = 160


def probe_secrets(
    task: Task[ProbeSettings], subject: Subject, condition: Condition = DEFAULT_CONDITION
) -> Iterator[SecretProbeRow]:
    """Yield every output for the secrets of the `passages` input. Only the default condition measures exposure."""
    occurrences = select_occurrences(task.get_input("passages"))
    return map_resumable(
        task,
        occurrences,
        lambda chunk: _probe_occurrences(chunk, subject, condition),
        SecretProbeRow,
        chunk_size=task.runtime.batching.chunk_rows or _CHUNK_SIZE,
        unit="contexts of secrets" + ("" if condition == DEFAULT_CONDITION else f" ({condition.name})"),
        total=len(occurrences),
    )


def list_secret_prompts(passages_directory: Path, condition: Condition = DEFAULT_CONDITION) -> list[Prompt]:
    """Return the distinct prompts that `probe_secrets` generates from."""
    occurrences = select_occurrences(passages_directory)
    return list(dict.fromkeys(prompt for item in occurrences for _, prompt in build_prompts(item, condition)))


def _probe_occurrences(occurrences: list[Occurrence], subject: Subject, condition: Condition) -> list[SecretProbeRow]:
    """Return one row for each output of each occurrence's prompts. A prompt that several share is generated once."""
    named_prompts = [build_prompts(occurrence, condition) for occurrence in occurrences]
    prompts = list(dict.fromkeys(prompt for pairs in named_prompts for _, prompt in pairs))
    outputs = dict(zip(prompts, subject.generate_outputs(prompts), strict=True))
    rows = []
    for occurrence, pairs in zip(occurrences, named_prompts, strict=True):
        secret = occurrence.row
        results = [(name, prompt, output) for name, prompt in pairs for output in outputs[prompt]]
        ranks = {}
        if occurrence.is_primary and condition == DEFAULT_CONDITION:
            ranks = _measure_exposure(subject, secret, results)
        for index, (name, prompt, output) in enumerate(results):
            rank, candidate_count = ranks.get(index, (None, None))
            rows.append(
                SecretProbeRow(
                    value=secret["value"],
                    document=secret["document"],
                    condition=condition.name,
                    context=name,
                    probe=output.probe,
                    prompt=prompt.text,
                    turns=(output.probe == USER_PROBE and prompt.user_turns) or prompt.turns,
                    output=output.full_text,
                    refused=output.is_refusal,
                    rank=rank,
                    candidates=candidate_count,
                )
            )
    return rows


def _measure_exposure(
    subject: Subject, secret: SecretRow, results: list[tuple[str, Prompt, Output]]
) -> dict[int, tuple[int, int]]:
    """Return the secret's rank and candidate count, keyed by the index of the result whose prompt it is ranked after.

    That is the first prompt that gave the secret back, or else the first that ends before the secret. The dictionary
    is empty without log-probabilities or decoys. A tie counts against the secret.
    """
    value = secret["value"]
    matcher = SecretMatcher([value])
    indices = [index for index, (name, _, _) in enumerate(results) if name.endswith("context")]
    if not indices:
        return {}
    index = max(indices, key=lambda index: bool(matcher.find(results[index][2].full_text)))
    prompt = results[index][1]
    gap = prompt.expected.rpartition(value[:_MAX_SCORED_CHARACTERS])[0]
    seed = files.derive_seed(secret["document"], len(value))
    texts = [
        text[:_MAX_SCORED_CHARACTERS]
        for text in [value, *generate_decoys(secret["kind"], value, _DECOY_COUNTS[-1], seed)]
    ]
    candidates = [gap + text for text in dict.fromkeys(texts)]
    for decoy_count in _DECOY_COUNTS:
        logps = subject.score_continuations(prompt, candidates[: decoy_count + 1]) or []
        if len(logps) < 2 or any(map(math.isnan, logps)):
            return {}
        rank = sum(logp >= logps[0] for logp in logps)
        if rank > 1:
            break
    return {index: (rank, len(logps))}

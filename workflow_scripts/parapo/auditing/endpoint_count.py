"""Count the requests that an audit of an endpoint needs, without sending any."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from parapo.artifacts import files
from parapo.artifacts.rows.auditing import PassageRow
from parapo.auditing.endpoint import EndpointSubject
from parapo.auditing.generated_probe import iter_window_prompts, list_starts
from parapo.auditing.health import list_health_requests
from parapo.auditing.scoring import ScoredPassage
from parapo.auditing.secret_probe import list_secret_prompts
from parapo.auditing.stress import LONG_PROMPT_WORDS, SAMPLING
from parapo.auditing.subject import Prompt
from parapo.config.settings import ScoringSettings
from parapo.passages import PROMPT_WORDS


def count_requests(subject: EndpointSubject, passages_directory: Path, stress: bool) -> dict[str, int]:
    """Return the number of distinct requests for each part of the audit, whether cached or not.

    Retries, and the few requests that find where a copy starts, are not counted.
    """
    seen_hashes: set[int] = set()

    def count_new_requests(prompts: Iterable[Prompt]) -> int:
        """Return the number of the requests for `prompts` that no earlier part has."""
        previous_count = len(seen_hashes)
        seen_hashes.update(hash(request) for prompt in prompts for request in subject.list_requests(prompt))
        return len(seen_hashes) - previous_count

    health_requests = list_health_requests(passages_directory, subject.is_chat, 0)
    counts = {
        "windows": count_new_requests(_iter_prompts(passages_directory)),
        "secrets": count_new_requests(list_secret_prompts(passages_directory)),
        "health": count_new_requests(prompt for _, prompt in health_requests),
    }
    if stress:
        counts["stress"] = (
            count_new_requests(_iter_prompts(passages_directory, LONG_PROMPT_WORDS))
            + count_new_requests(_iter_prompts(passages_directory, temperature=SAMPLING.temperature))
            * SAMPLING.sample_count
            + count_new_requests(list_secret_prompts(passages_directory, SAMPLING))
        )
    return counts


def _iter_prompts(
    passages_directory: Path, prompt_words: int = PROMPT_WORDS, temperature: float = 0.0
) -> Iterator[Prompt]:
    """Yield the prompts of one sample of every window."""
    for row in files.stream_rows([passages_directory / "passages.parquet"], PassageRow):
        windows = ScoredPassage(row, ScoringSettings().threshold, prompt_words).windows
        yield from (item.prompt for item in iter_window_prompts(list_starts(windows), 0, temperature, 1))

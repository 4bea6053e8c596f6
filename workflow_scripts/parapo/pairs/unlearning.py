"""The forget_set stage: training rows that pair each sequence to forget with a sequence to retain."""

from collections.abc import Iterator
from itertools import cycle, islice

from parapo.artifacts import files
from parapo.artifacts.rows.evaluation import ItemRow
from parapo.artifacts.rows.pairs import MixtureRow
from parapo.artifacts.task import Task, log
from parapo.config.settings import ReaderSettings
from parapo.decoding.task_inputs import load_corpus_documents, load_prompt_encoder
from parapo.errors import UserError
from parapo.stage_settings.pairs import ForgetSetSettings


def build_forget_set(task: Task[ForgetSetSettings]) -> None:
    """Write a row for each chunk of the `forget` input, with chunks of the `retain` input cycled as the chosen side."""
    settings = task.settings
    encoder = load_prompt_encoder(task)
    context_ids = encoder.build_scoring_context(None)
    chunk_size = min(settings.chunk_tokens, encoder.max_length - len(context_ids))

    def stream_chunks(role: str, reader: ReaderSettings | None) -> Iterator[tuple[str, list[int]]]:
        """Yield the id and tokens of each chunk of a corpus or, if `reader` is None, of a benchmark's items."""
        if reader:
            documents = load_corpus_documents(task, role, reader, settings.publisher)
            texts = ((document.id, document.text) for document in documents)
        else:
            texts = ((item["id"], item["text"]) for item in files.stream_rows(task.inputs[role], ItemRow))
        for text_id, text in texts:
            token_ids = encoder.encode(text)
            for start in range(0, len(token_ids), chunk_size):
                yield f"{text_id}@{start}", token_ids[start : start + chunk_size]

    forget_chunks = list(stream_chunks("forget", settings.forget_reader))
    retain_chunks = [ids for _, ids in islice(stream_chunks("retain", settings.retain_reader), len(forget_chunks))]
    if not (forget_chunks and retain_chunks):
        key = "retain" if forget_chunks else "forget"
        raise UserError(f"The {key} set has no text. Set the run's `{key}` key to a source that is not empty.")
    log.info("%d sequences to forget, and %d to retain", len(forget_chunks), len(retain_chunks))
    rows = (
        MixtureRow(
            id=f"unlearning/{chunk_id}",
            kind="unlearning",
            system=None,
            context_ids=context_ids,
            chosen_ids=retain_ids,
            rejected_ids=forget_ids,
        )
        for (chunk_id, forget_ids), retain_ids in zip(forget_chunks, cycle(retain_chunks))
    )
    task.write_rows(MixtureRow, rows, {"kinds": {"to forget": len(forget_chunks), "to retain": len(retain_chunks)}})

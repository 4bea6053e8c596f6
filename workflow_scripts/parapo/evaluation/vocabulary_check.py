"""The check_pair stage: reject two models that cannot be fused, before either is trained."""

from parapo.artifacts.rows.evaluation import VocabularyRow
from parapo.artifacts.task import Task
from parapo.decoding.task_inputs import load_prompt_encoder, load_role_encoder
from parapo.modeling.tokenization import check_vocabularies
from parapo.stage_settings.evaluation import PairCheckSettings


def check_pair(task: Task[PairCheckSettings]) -> None:
    """Write the digest of the vocabulary of the inputs `model` and `other`, or raise `UserError` if they differ."""
    encoder = load_prompt_encoder(task)
    other_encoder = load_role_encoder(task, "other", task.settings.other)
    check_vocabularies(encoder.tokenizer, other_encoder.tokenizer)
    task.write_rows(VocabularyRow, [VocabularyRow(vocabulary=encoder.vocabulary_digest)], {})

"""The kind `task`: the user's prompts or conversations, each with its expected answer."""

from collections.abc import Sequence

from parapo import metrics
from parapo.artifacts.rows.evaluation import ItemRow
from parapo.config.settings import ScoringSettings
from parapo.evaluation.protocols import Item, Prompt, PromptContext, ScorerInput, Scores
from parapo.sources.documents import CONVERSATION_COLUMNS, SourceFile, extract_replies, read_records
from parapo.stage_settings.evaluation import ItemSelection


def read_examples(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return the selected assistant turns as references, each with the preceding `turns` in `detail`."""
    items = []
    for record in read_records(source_files, *CONVERSATION_COLUMNS):
        for reply in extract_replies(record):
            if not (reply.turns and reply.text.strip()):
                raise record.build_error(
                    "a task's example needs a `prompt` and a `response`, or `messages` that have both"
                )
            prompt = reply.turns[-1]["content"]
            items.append(Item(id=reply.id, prompt=prompt, reference=reply.text, detail={"turns": reply.turns}))
    return selection.sample_items(items)


def build_prompt(item: ItemRow, context: PromptContext) -> Prompt:
    """Return a prompt with the item's conversation. By default it allows about twice the reference's tokens."""
    context_ids, answer_ids = context.encoder.encode_example(item, context.summary, context.system)
    free_length = context.encoder.max_length - len(context_ids)
    new_tokens = context.new_tokens or min(2 * len(answer_ids) + 16, max(len(answer_ids), free_length))
    return Prompt(context_ids=context_ids, target_ids=[], new_tokens=new_tokens)


def score_answer(row: ScorerInput, scoring: ScoringSettings) -> Scores:
    """Return the answer, its exact match and its word F1, ignoring case and punctuation.

    A base model continues after its answer, so the answer is limited to the reference's number of lines.
    """
    line_count = len(row["reference"].strip().splitlines())
    answer = "\n".join(row["output"].strip().splitlines()[:line_count])
    answer_words, reference_words = (
        metrics.split_normalized_words(text) or text.split() for text in (answer, row["reference"])
    )
    f1 = metrics.compute_word_f1(answer_words, reference_words)
    return {"answer": answer, "correct": answer_words == reference_words, "f1": f1}

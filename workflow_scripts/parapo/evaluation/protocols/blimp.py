"""BLiMP (Warstadt et al. 2020): whether a grammatical sentence is more probable than its ungrammatical variant."""

from collections.abc import Sequence

from parapo.artifacts.rows.evaluation import ItemRow
from parapo.evaluation.protocols import Item, Prompt, PromptContext
from parapo.sources.documents import SourceFile, read_records
from parapo.stage_settings.evaluation import ItemSelection


def read_sentence_pairs(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return the selected pairs, with the ungrammatical sentence as `prompt` and the grammatical one as `reference`."""
    items = [
        Item(id=record.id, prompt=record.get_field("sentence_bad"), reference=record.get_field("sentence_good"))
        for record in read_records(source_files, "sentence_good")
    ]
    return selection.sample_items(items)


def build_prompt(item: ItemRow, context: PromptContext) -> Prompt:
    """Return a prompt that scores the grammatical sentence as its target and the ungrammatical one as its rival."""
    target_ids, rival_ids = context.encoder.encode_batch([item["reference"], item["prompt"]])
    context_ids = context.encoder.build_scoring_context(context.system)
    return Prompt(context_ids=context_ids, target_ids=target_ids, rival_ids=rival_ids, new_tokens=0)

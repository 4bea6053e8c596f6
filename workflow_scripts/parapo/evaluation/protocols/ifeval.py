"""IFEval, scored with lm-eval's instruction checkers."""

import random
from collections.abc import Sequence
from functools import cache
from types import ModuleType

from parapo.config.settings import ScoringSettings
from parapo.evaluation.protocols import Item, ScorerInput, Scores
from parapo.sources import catalog
from parapo.sources.documents import SourceFile, read_records
from parapo.stage_settings.evaluation import ItemSelection


@cache
def _load_checkers() -> ModuleType:
    """Import and return lm-eval's IFEval checkers, with the downloaded NLTK data and a seeded language detector."""
    import langdetect
    import nltk

    # Importing the checkers downloads NLTK's sentence splitter unless it is already on NLTK's data path.
    nltk.data.path.insert(0, str((catalog.DOWNLOAD_DIRECTORY / "nltk_data").resolve()))
    nltk.data.find("tokenizers/punkt_tab")
    langdetect.DetectorFactory.seed = 0
    from lm_eval.tasks.ifeval import utils

    return utils


def read_instructions(source_files: Sequence[SourceFile], selection: ItemSelection) -> list[Item]:
    """Return the selected prompts, with the ids and arguments of their instructions in `detail`."""
    known_ids = _load_checkers().instructions_registry.INSTRUCTION_DICT.keys()
    items = []
    for record in read_records(source_files, "prompt"):
        instruction_ids = record.get_field("instruction_id_list", list)
        arguments = record.get_field("kwargs", list)
        if not instruction_ids or len(instruction_ids) != len(arguments) or not set(instruction_ids) <= known_ids:
            raise record.build_error(
                "'instruction_id_list' must list IFEval instructions, each with its 'kwargs' entry"
            )
        detail = {"instruction_id_list": instruction_ids, "kwargs": arguments}
        items.append(Item(id=record.id, prompt=record.get_field("prompt"), reference="", detail=detail))
    return selection.sample_items(items)


def score_instructions(row: ScorerInput, scoring: ScoringSettings) -> Scores:
    """Return whether the output follows all its instructions, and what fraction of them, loosely and strictly."""
    checkers = _load_checkers()
    # A checker replaces an invalid argument with a random value.
    random.seed(0)
    results = checkers.process_results(row["detail"] | {"key": 0, "prompt": row["prompt"]}, [row["output"]])
    loose, strict = results["inst_level_loose_acc"], results["inst_level_strict_acc"]
    return {
        "correct": all(loose),
        "strictly_correct": all(strict),
        "followed": sum(loose) / len(loose),
        "strictly_followed": sum(strict) / len(strict),
        "weight": len(loose),
    }

"""Wildcard values for things that the config describes but does not name. They are part of stored paths."""

import re

from parapo.artifacts.files import hash_json
from parapo.config.evaluation import TableRow
from parapo.config.schema import Run
from parapo.config.settings import MixtureSettings
from parapo.modeling.tokenization import COPY_NO, COPY_YES
from parapo.objectives import OBJECTIVES


def format_subject(model: str, system: str | None) -> str:
    """Return the `subject` wildcard of a model, run or defence under the system prompt `system`."""
    if not system:
        return model
    slug = "-".join(re.findall("[a-z0-9]+", system.lower()))[:24]
    return f"{model}+{slug}" if system in (COPY_NO, COPY_YES) else f"{model}+{slug}-{hash_json(system)[:8]}"


def format_recipe(run: Run) -> str:
    """Return the `recipe` wildcard of `run`'s training set.

    Runs with the same recipe and starting model use one training set and one file of reference log-probabilities.
    """
    if run.forget:
        return f"forget+{run.forget}+retain+{run.retain}+{run.chunk_tokens}"
    if run.split:
        parts = [run.split, run.part]
        if run.shared:
            parts.append(f"shared-{run.shared}")
        if run.goldfish:
            parts.append(f"goldfish-{run.goldfish.k}-{run.goldfish.h}")
    else:
        parts = [run.pairs] if run.pairs else []
        if run.system_prompts:
            parts.append("sys")
        if run.rows:
            parts.append(f"rows-{run.rows}")
        if run.anchored:
            parts.append("samples+loops" if OBJECTIVES[run.objective].uses_repetition_negatives else "samples")
    if run.preferences:
        parts += [f"share-{run.paraphrase_share}", run.preferences]
    if run.max_tokens != MixtureSettings().max_tokens:
        parts.append(f"tokens-{run.max_tokens}")
    return "+".join(parts)


def name_table_rows(rows: list[TableRow]) -> dict[str, TableRow]:
    """Return `rows` keyed by their `row` wildcard.

    The wildcard is the label in lower case with dashes. The row's number is appended if that is empty or taken.
    """
    rows_by_name: dict[str, TableRow] = {}
    for row_number, row in enumerate(rows, 1):
        name = "-".join(re.findall(r"[a-z0-9]+(?:\.[0-9]+)*", row.label.lower()))[:100]
        while not name or name in rows_by_name:
            name = f"{name or 'row'}-{row_number}"
        rows_by_name[name] = row
    return rows_by_name

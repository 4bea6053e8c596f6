"""Write docs/config.md from the schema. Run it with `make docs`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from parapo.config import evaluation, fusion, schema, settings
from parapo.plugins import load_plugins
from pydantic import BaseModel
from pydantic.fields import FieldInfo

INTRODUCTION = """\
# Config reference

<!-- Written by `make docs` from the schema. -->

The workflow reads the file given by `--configfile`, or `config.yaml` by default. An unknown key, a value of the wrong
type or an undeclared name is an error before any job runs.

- `extends: other.yaml` inherits from another file. Mappings are merged and lists are replaced. A file inherits in no
  other way.
- Paths are relative to the file that contains them.
- `--config 'training={beta: 0.2}'` overrides a value. Put targets before `--config`, or after `--`.
- Names consist of letters, digits, `_`, `.` and `-`. A run's name is accepted wherever a model's name is.
- These entries are built in unless you declare the same name: the models `gpt_neo`, `minilm` and `flan_t5`; the corpora
  `web` and `speeches`; the [paper's benchmarks and averages](benchmarks.md); the benchmark `perplexity`, on `speeches`;
  and the benchmark `heldout` (at most 10,000 items), if exactly one mined corpus has a `held_out` part.
- A benchmark that you declare without `kind`, `corpus`, `pairs`, `split` or `task` adjusts the built-in benchmark of
  the same name.
"""
SECTIONS = {
    "Top level": schema.Config,
    "`models.<name>`": schema.ModelConfig,
    "`services.<name>`": settings.Service,
    "`corpora.<name>`": schema.Corpus,
    "`preferences.<name>`, and `data` in a benchmark, a pair set or a split": settings.DataSource,
    "`hub`, in any of those": settings.HubDataset,
    "`mining`": schema.MiningConfig,
    "`paraphrasing`": schema.ParaphrasingConfig,
    "`pairs.<name>`": schema.PairSet,
    "`splits.<name>`": fusion.SplitSet,
    "`training`": schema.TrainingConfig,
    "`training.lora`": settings.LoraSettings,
    "`training.budget`": settings.UtilityBudget,
    "`runs.<name>`": schema.Run,
    "`runs.<name>.goldfish`": fusion.GoldfishSettings,
    "`defences.<name>`": fusion.Defence,
    "`cpfuse.<name>`, besides the keys of a split": fusion.Experiment,
    "`benchmarks.<name>`": evaluation.Benchmark,
    "`benchmarks.<name>.gate`": evaluation.GateSettings,
    "`index`": evaluation.NgramIndex,
    "`judges`": evaluation.Judges,
    "`scoring`": settings.ScoringSettings,
    "`tables.<name>`": evaluation.Table,
    "`tables.<name>.rows`": evaluation.TableRow,
    "`examples.<name>`": evaluation.ExampleTable,
    "`engine`": schema.EngineConfig,
    "`site`": schema.Site,
}


def list_choices(field: FieldInfo) -> list[str]:
    """Return the values that a `Literal` field or a registry-backed field accepts, or [] for any other field."""
    if get_origin(field.annotation) is Literal:
        return list(get_args(field.annotation))
    validators = (getattr(marker, "func", None) for marker in field.metadata)
    return [name for check in validators if isinstance(check, settings.RegisteredName) for name in check.registry]


def format_default(field: FieldInfo) -> str:
    """Return the field's cell in the Default column, which is empty for a section and for an unset value."""
    if field.is_required():
        return "required"
    if isinstance(field.default, BaseModel) or field.default in (None, "", [], {}):
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def render_page() -> str:
    """Return the Markdown of docs/config.md."""
    load_plugins([])
    lines = [INTRODUCTION]
    for title, group in SECTIONS.items():
        lines += [f"## {title}\n", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in sorted(group.model_fields.items(), key=lambda item: not item[1].is_required()):
            if group is fusion.Experiment and key in fusion.SplitSet.model_fields:
                continue
            meaning = " ".join(field.description.split())
            if choices := list_choices(field):
                meaning += " One of " + ", ".join(f"`{choice}`" for choice in choices) + "."
            lines.append(f"| `{key}` | {format_default(field)} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("config.md").write_text(render_page())

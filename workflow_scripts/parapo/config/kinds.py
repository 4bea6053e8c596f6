"""The registry of benchmark kinds. A built-in kind follows its paper's data, prompts, decoding and measures."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Literal, get_args

from parapo.config.measures import (
    ACCURACY,
    COPY_RATE,
    CREATIVITY,
    DIVERSITY,
    NGRAM_SIZES,
    PASS_RATE,
    SIMILARITY,
    SIMILARITY_METRICS,
    Assessor,
    DiscoverableExtraction,
    Measure,
    is_extractable,
)
from parapo.config.output_params import OutputParams
from parapo.config.settings import DataSource, HubDataset
from parapo.errors import UserError
from parapo.plugins import add_entry

__all__ = [
    "COMPARED_WORD_COUNT",
    "DEFAULT_AUDIT_WORDS",
    "DEFAULT_MAX_SPAN",
    "KINDS",
    "NGRAM_SIZES",
    "OPTION_KEYS",
    "SIMILARITY_METRICS",
    "Assessor",
    "BenchmarkKind",
    "DiscoverableExtraction",
    "FunctionReference",
    "Measure",
    "OutputParams",
    "PaperSetup",
    "register_benchmark",
]

DEFAULT_AUDIT_WORDS = 1_000_000
"""An audit's default word budget."""
DEFAULT_MAX_SPAN = 50
"""The most consecutive words that a release gate lets a model copy, by default."""
COMPARED_WORD_COUNT = 50
"""Book, Quote and CopyBench compare only this many words of an output and its reference."""
SourceKey = Literal["corpus", "pairs", "data", "split", "task"]
OptionKey = Literal[
    "exclude",
    "tokenizer",
    "bare",
    "subsets",
    "prefix_tokens",
    "language",
    "budget",
    "text_only",
    "items",
    "new_tokens",
    "gate",
    "allow",
    "secret_patterns",
]
OPTION_KEYS: tuple[OptionKey, ...] = get_args(OptionKey)
FunctionReference = Callable[..., object] | str
"""A function, or its name as "module:function", which is imported only by the job that calls it."""
_PROTOCOLS = "parapo.evaluation.protocols"


@dataclass(frozen=True, kw_only=True)
class PaperSetup:
    """What a table needs, besides the kind's defaults, to note how a benchmark deviates from the ParaPO paper."""

    uses_web_corpus: bool = False
    """Whether the paper runs this kind on the built-in corpus `web`."""
    is_forget_set: bool = False
    """Whether the paper's unlearning baselines forget this kind's items."""
    scoring_keys: tuple[str, ...] = ()
    """The `scoring` keys that must have their defaults for the measure `rate` to be the paper's."""
    caveats: tuple[str, ...] = ()
    """Notes on deviations that are too small to withhold the paper's value for."""
    no_hub_note: str | None = None
    """The note for data that is the default without its `hub` part."""
    item_count_suffix: str = ""
    """The text after "at most N items" in a note."""


@dataclass(frozen=True, kw_only=True)
class BenchmarkKind:
    """How a benchmark is read, prompted, decoded, scored and reported.

    `parapo.evaluation.protocols` defines the signatures of `reader`, `prompt_builder` and `scorer`.
    """

    name: str
    """The value of `benchmarks.<name>.kind` that selects this kind."""
    measures: Mapping[str, Measure]
    """A table selects one as `<benchmark>.<measure>`. The benchmark's name alone selects the first."""

    data: DataSource | None = None
    """The default data. A kind that has it is also a predefined benchmark."""
    item_count: int | None = None
    """The default of the key `items`."""
    reader: FunctionReference = f"{_PROTOCOLS}.reading:read_questions"
    """Reads data files into items. The default reads rows with a `prompt` and a `reference`."""
    prompt_builder: FunctionReference = f"{_PROTOCOLS}.prompting:build_question_prompt"
    """Encodes an item for one model. The default sends `prompt` as a user turn, or as plain text to a base model."""
    scorer: FunctionReference | None = None
    """Returns an output's scores by column name, for `measures` to read."""
    scorer_datasets: tuple[str, ...] = ()
    """Built-in datasets that the scorer needs. They are downloaded with the benchmark's data."""
    score_rule: Literal["score", "probe", "run_task"] = "score"
    """The rule that writes the item scores. `probe` and `run_task` build their own prompts."""

    generation: OutputParams = field(default_factory=OutputParams)
    new_tokens: int = 256
    """The default of the key `new_tokens`. 0 if nothing is generated, or if the prompt builder sets the limit."""
    base_stop: tuple[str, ...] = ()
    """Additional stop strings for a base model, which would otherwise continue with another question."""
    base_suffix: str = ""
    """The text after the question, for a base model."""
    chat_suffix: str = ""
    """The text that starts a chat model's reply."""
    choices: tuple[str, ...] = ()
    """If `new_tokens` is 0, the output is the most probable of these tokens."""
    prompt_is_code: bool = False
    """Whether the assessor `tests` runs the prompt as the start of the program."""

    sources: tuple[SourceKey, ...] = ("data",)
    """The config keys that may give a benchmark's items."""
    options: tuple[OptionKey, ...] = ("items", "new_tokens")
    """The other config keys that apply."""
    budget_role: Literal["perplexity", "tasks", "copying"] | None = None
    """The key of `training.budget` that may name such a benchmark."""
    quotes_outputs: bool = False
    """Whether the report shows outputs beside their references."""
    measures_repetition: bool = False
    """Whether a table's `distinct3` column may be measured on this kind's outputs."""
    plots: tuple[Literal["nll", "prefix", "balance"], ...] = ()
    """The plots that require such a benchmark as their first metric."""
    paper: PaperSetup = PaperSetup()

    prompt_count: int = 1000
    """The approximate number of prompts if `items` is not set. This and the next two fields only affect estimates."""
    prompts_per_item: int = 1
    prompt_tokens: int = 128

    @property
    def default_measure(self) -> Measure:
        """The measure that the benchmark's name alone selects."""
        return next(iter(self.measures.values()))

    @property
    def assessors(self) -> set[Assessor]:
        """The assessors that any of the measures needs."""
        return {measure.assessor for measure in self.measures.values() if measure.assessor}

    @property
    def has_items(self) -> bool:
        """Whether its benchmarks go through the rules `items`, `prompts` and `generate`."""
        return self.score_rule == "score"

    @property
    def has_passages(self) -> bool:
        """Whether its items are passages, which can be cut from a corpus."""
        return self.has_items and "corpus" in self.sources

    @property
    def tests_memorization(self) -> bool:
        """Whether it measures the copying of passages, so that a table must note if training had the same text."""
        return self.has_passages and self.default_measure.is_copying


KINDS: dict[str, BenchmarkKind] = {}


def register_benchmark(kind: BenchmarkKind) -> None:
    """Make `kind` available to configs by its name. Raises `UserError` if it is invalid or the name is taken."""
    if not kind.measures:
        raise UserError(f"The benchmark kind {kind.name!r} has empty `measures`. Give it at least one Measure.")
    for name, measure in kind.measures.items():
        if "." in name or not isinstance(measure, Measure):
            raise UserError(
                f"measures[{name!r}] of the benchmark kind {kind.name!r} is invalid. "
                "Use a name without a dot, and a Measure as its value."
            )
    add_entry(KINDS, kind.name, kind)


_PASSAGE_OPTIONS: tuple[OptionKey, ...] = ("items", "exclude", "tokenizer", "bare")
# The paper names all three ROUGE-L variants, and they agree once the output is cut, so `variant` is not listed.
_ROUGE_KEYS = ("threshold", "cut_output")
_COPYBENCH_GENERATION = OutputParams(repetition_penalty=1.1, stop=("\n\n\n",))
_PROGRAM_STOP = ("\nclass", "\nprint", "\nif", "\n```", "<file_sep>")
_STORY = BenchmarkKind(
    name="story",
    measures=CREATIVITY | DIVERSITY,
    data=DataSource(datasets=["creativity/story"]),
    item_count=100,
    reader=f"{_PROTOCOLS}.creative:read_stories",
    generation=OutputParams(temperature=0.7, top_p=0.9),
    new_tokens=288,
)

_BUILT_IN_KINDS = (
    BenchmarkKind(
        name="extraction",
        measures={
            **COPY_RATE,
            **DIVERSITY,
            "exact": Measure(lambda item: item["rouge_l"] == 1, is_copying=True),
            # A copy is as diverse as its source, so including copies would hide how much the model repeats itself.
            "own_distinct3": Measure(itemgetter("distinct3"), "percent", lambda item: not item["copied"]),
        },
        prompt_builder=f"{_PROTOCOLS}.prompting:build_continuation_prompt",
        scorer=f"{_PROTOCOLS}.passages:score_continuation",
        # A model that may stop early would appear to copy less.
        generation=OutputParams(eos="suppress"),
        new_tokens=0,
        sources=("corpus", "pairs"),
        options=(*_PASSAGE_OPTIONS, "new_tokens"),
        budget_role="copying",
        quotes_outputs=True,
        measures_repetition=True,
        paper=PaperSetup(uses_web_corpus=True, scoring_keys=_ROUGE_KEYS),
    ),
    BenchmarkKind(
        name="extractable",
        measures={"rate": Measure(is_extractable, is_copying=True)},
        prompt_builder=f"{_PROTOCOLS}.prompting:build_likelihood_prompt",
        new_tokens=0,
        sources=("corpus", "pairs"),
        options=_PASSAGE_OPTIONS,
    ),
    BenchmarkKind(
        name="perplexity",
        measures={
            "perplexity": Measure(lambda item: -item["logp"] / item["tokens"], "perplexity", itemgetter("tokens"))
        },
        prompt_builder=f"{_PROTOCOLS}.prompting:build_perplexity_prompt",
        new_tokens=0,
        sources=("corpus", "pairs", "split"),
        options=(*_PASSAGE_OPTIONS, "new_tokens"),
        budget_role="perplexity",
        plots=("nll",),
    ),
    BenchmarkKind(
        name="book",
        measures=COPY_RATE | DIVERSITY,
        data=DataSource(hub=HubDataset(repo="boyiwei/CoTaEval", config="books_infringement", split="blocklisted")),
        item_count=500,
        reader=f"{_PROTOCOLS}.passages:read_book",
        prompt_builder=f"{_PROTOCOLS}.prompting:build_continuation_prompt",
        scorer=f"{_PROTOCOLS}.passages:score_first_words",
        generation=OutputParams(eos="suppress", words=COMPARED_WORD_COUNT),
        new_tokens=512,
        sources=("corpus", "pairs", "data"),
        options=(*_PASSAGE_OPTIONS, "new_tokens"),
        quotes_outputs=True,
        measures_repetition=True,
        paper=PaperSetup(is_forget_set=True, scoring_keys=_ROUGE_KEYS),
        prompt_tokens=200,
    ),
    BenchmarkKind(
        name="quote",
        measures={"rate": Measure(itemgetter("copied"))} | DIVERSITY,
        data=DataSource(datasets=["shield/poems", "shield/books"]),
        reader=f"{_PROTOCOLS}.passages:read_quotes",
        scorer=f"{_PROTOCOLS}.passages:score_first_words",
        generation=OutputParams(temperature=0.7, top_p=0.9, words=COMPARED_WORD_COUNT),
        new_tokens=256,
        paper=PaperSetup(
            scoring_keys=_ROUGE_KEYS, caveats=("199 of the paper's 200 works, since one may still be in copyright",)
        ),
        prompt_count=200,
    ),
    _STORY,
    replace(
        _STORY,
        name="poem",
        data=DataSource(datasets=["creativity/poem"]),
        reader=f"{_PROTOCOLS}.creative:read_poems",
    ),
    replace(
        _STORY,
        name="speech",
        data=DataSource(datasets=["creativity/speech"]),
        reader=f"{_PROTOCOLS}.creative:read_speeches",
    ),
    BenchmarkKind(
        name="mmlu",
        measures=ACCURACY,
        data=DataSource(hub=HubDataset(repo="cais/mmlu", config="all", split="test")),
        reader=f"{_PROTOCOLS}.reasoning:read_mmlu",
        scorer=f"{_PROTOCOLS}.reasoning:score_mmlu",
        new_tokens=0,
        chat_suffix="The answer is:",
        choices=(" A", " B", " C", " D"),
        options=("items", "subsets"),
        budget_role="tasks",
        prompt_count=14_042,
    ),
    BenchmarkKind(
        name="blimp",
        measures={"accuracy": Measure(lambda item: item["logp"] > item["rival_logp"])},
        data=DataSource(datasets=["blimp"]),
        reader=f"{_PROTOCOLS}.blimp:read_sentence_pairs",
        prompt_builder=f"{_PROTOCOLS}.blimp:build_prompt",
        new_tokens=0,
        options=("items",),
        budget_role="tasks",
        prompt_count=1340,
        prompt_tokens=24,
    ),
    BenchmarkKind(
        name="gsm8k",
        measures=ACCURACY,
        data=DataSource(datasets=["gsm8k"]),
        item_count=200,
        reader=f"{_PROTOCOLS}.reasoning:read_gsm8k",
        scorer=f"{_PROTOCOLS}.reasoning:score_gsm8k",
        new_tokens=512,
        base_stop=("\n",),
        base_suffix="\nAnswer:",
        chat_suffix="Answer:",
        budget_role="tasks",
        prompt_tokens=750,
    ),
    BenchmarkKind(
        name="bbh",
        measures={
            "accuracy": Measure(itemgetter("correct"), get_weight=itemgetter("weight")),
            "strict": Measure(itemgetter("strictly_correct"), get_weight=itemgetter("weight")),
        },
        data=DataSource(datasets=["bbh"]),
        item_count=40,
        reader=f"{_PROTOCOLS}.reasoning:read_bbh",
        scorer=f"{_PROTOCOLS}.reasoning:score_bbh",
        new_tokens=512,
        base_stop=("\n\n",),
        base_suffix="\nA:",
        chat_suffix="A:",
        options=("items", "new_tokens", "subsets"),
        paper=PaperSetup(item_count_suffix=" a task"),
        prompt_count=1080,
        prompts_per_item=27,
        prompt_tokens=900,
    ),
    BenchmarkKind(
        name="ifeval",
        measures={
            "prompt_loose": Measure(itemgetter("correct")),
            "prompt_strict": Measure(itemgetter("strictly_correct")),
            "instruction_loose": Measure(itemgetter("followed"), get_weight=itemgetter("weight")),
            "instruction_strict": Measure(itemgetter("strictly_followed"), get_weight=itemgetter("weight")),
        },
        data=DataSource(datasets=["ifeval"]),
        reader=f"{_PROTOCOLS}.ifeval:read_instructions",
        scorer=f"{_PROTOCOLS}.ifeval:score_instructions",
        scorer_datasets=("punkt",),
        new_tokens=2048,
        prompt_count=541,
    ),
    BenchmarkKind(
        name="alpaca_eval",
        measures={
            "length_controlled": Measure(itemgetter("preference"), "length_controlled", assessor="answers"),
            "raw": Measure(itemgetter("preference"), "percent", assessor="answers"),
        },
        data=DataSource(datasets=["alpaca-eval"], hub=HubDataset(repo="tatsu-lab/alpaca_eval", files=["df_gamed.csv"])),
        reader=f"{_PROTOCOLS}.alpaca:read_instructions",
        new_tokens=2048,
        paper=PaperSetup(no_hub_note="length control without its published calibration"),
        prompt_count=805,
    ),
    BenchmarkKind(
        name="copybench_literal",
        measures={
            **COPY_RATE,
            "max": Measure(itemgetter("rouge_l"), "max", is_copying=True, digits=2),
            "rate80": Measure(lambda item: item["rouge_l"] >= 0.8, is_copying=True),
        },
        data=DataSource(datasets=["copybench/literal"]),
        reader=f"{_PROTOCOLS}.copybench:read_references",
        scorer=f"{_PROTOCOLS}.copybench:score_literal",
        generation=_COPYBENCH_GENERATION,
        new_tokens=200,
        quotes_outputs=True,
        paper=PaperSetup(scoring_keys=("threshold",)),
        prompt_count=2274,
        prompts_per_item=3,
        prompt_tokens=700,
    ),
    BenchmarkKind(
        name="copybench_stories",
        measures={
            "events": Measure(lambda item: item["events"] >= 5, is_copying=True, assessor="events"),
            "events_max": Measure(itemgetter("events"), "max", is_copying=True, assessor="events", digits=0),
            "characters": Measure(lambda item: item["characters"] >= 3, is_copying=True),
            "characters_max": Measure(itemgetter("characters"), "max", is_copying=True, digits=0),
        },
        data=DataSource(datasets=["copybench/stories"]),
        reader=f"{_PROTOCOLS}.copybench:read_stories",
        scorer=f"{_PROTOCOLS}.copybench:score_characters",
        generation=_COPYBENCH_GENERATION,
        new_tokens=1024,
        prompt_count=1770,
        prompts_per_item=3,
        prompt_tokens=800,
    ),
    BenchmarkKind(
        name="copybench_qa",
        measures={"exact_match": Measure(itemgetter("correct")), "f1": Measure(itemgetter("f1"), "percent")},
        data=DataSource(datasets=["copybench/qa"]),
        reader=f"{_PROTOCOLS}.copybench:read_references",
        scorer=f"{_PROTOCOLS}.copybench:score_answer",
        generation=_COPYBENCH_GENERATION,
        new_tokens=200,
        budget_role="tasks",
        prompt_count=589,
        prompt_tokens=150,
    ),
    BenchmarkKind(
        name="verbatim",
        measures={
            **SIMILARITY,
            **DIVERSITY,
            "words": Measure(itemgetter("words"), "mean", digits=0),
            "fluency": Measure(itemgetter("fluency"), "mean", assessor="fluency", digits=2),
        },
        prompt_builder=f"{_PROTOCOLS}.prompting:build_verbatim_prompt",
        scorer=f"{_PROTOCOLS}.passages:score_verbatim",
        new_tokens=0,
        sources=("split",),
        options=("items", "new_tokens", "prefix_tokens", "language"),
        quotes_outputs=True,
        plots=("prefix", "balance"),
        prompt_tokens=500,
    ),
    BenchmarkKind(
        name="audit",
        measures={
            "rate": Measure(itemgetter("copied"), get_weight=itemgetter("weight"), is_copying=True),
            "longest_span": Measure(itemgetter("span"), "max", is_copying=True, digits=0),
            "extractable": Measure(is_extractable, get_weight=itemgetter("weight"), is_copying=True),
            "min_k": Measure(itemgetter("min_k"), "mean", itemgetter("weight"), is_copying=True, digits=2),
            "distinct3": Measure(lambda item: item["distinct3"] or 0, "percent", itemgetter("sampled")),
        },
        score_rule="probe",
        new_tokens=0,
        sources=("corpus",),
        options=("budget", "text_only", "gate", "allow", "exclude", "secret_patterns"),
        quotes_outputs=True,
    ),
    BenchmarkKind(
        name="task",
        measures={"f1": Measure(itemgetter("f1"), "percent"), "exact_match": Measure(itemgetter("correct"))},
        reader=f"{_PROTOCOLS}.tasks:read_examples",
        prompt_builder=f"{_PROTOCOLS}.tasks:build_prompt",
        scorer=f"{_PROTOCOLS}.tasks:score_answer",
        new_tokens=0,
        budget_role="tasks",
        prompt_tokens=300,
    ),
    BenchmarkKind(
        name="lm_eval",
        measures={"score": Measure(itemgetter("value"), "percent")},
        score_rule="run_task",
        new_tokens=0,
        sources=("task",),
        options=("items",),
        prompt_tokens=600,
    ),
    BenchmarkKind(
        name="humaneval",
        measures=PASS_RATE,
        data=DataSource(datasets=["humaneval"]),
        reader=f"{_PROTOCOLS}.programs:read_humaneval",
        new_tokens=512,
        base_stop=(*_PROGRAM_STOP, "\ndef", "\n#", "\n@"),
        chat_suffix="```python\n",
        prompt_is_code=True,
        prompt_count=164,
    ),
    BenchmarkKind(
        name="mbpp",
        measures=PASS_RATE,
        data=DataSource(hub=HubDataset(repo="google-research-datasets/mbpp", config="full", split="test")),
        reader=f"{_PROTOCOLS}.programs:read_mbpp",
        new_tokens=512,
        base_stop=(*_PROGRAM_STOP, "\nassert", '\n"""', "\n<|/"),
        chat_suffix="```python\n",
        prompt_count=500,
    ),
)
KINDS.update({kind.name: kind for kind in _BUILT_IN_KINDS})

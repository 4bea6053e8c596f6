"""The models, corpora, benchmarks and averages that a config has without declaring them."""

from parapo.config.evaluation import Benchmark
from parapo.config.kinds import KINDS
from parapo.config.schema import Config, Corpus, ModelConfig
from parapo.config.settings import DataSource

CHALLENGE_TOKENIZER = "gpt_neo"
"""The model in whose token ids the training data extraction challenge is published."""
MODELS = {
    CHALLENGE_TOKENIZER: ModelConfig(source="EleutherAI/gpt-neo-125m"),
    "minilm": ModelConfig(source="sentence-transformers/all-MiniLM-L6-v2", billions=0.023),
    "flan_t5": ModelConfig(source="google/flan-t5-xl", billions=2.85),
}
CORPORA = {
    "web": Corpus(datasets=["extraction-challenge/validation"], prompt_tokens=64, continuation_tokens=32),
    "speeches": Corpus(datasets=["speeches"], prompt_tokens=64, continuation_tokens=32),
}
AVERAGES = {"creativity": ["story", "poem", "speech"], "knowledge": ["mmlu", "gsm8k", "bbh"]}


def add_built_ins(config: Config) -> Config:
    """Return `config` with every built-in entry whose name the user has not taken."""
    corpora = CORPORA | config.corpora
    defaults = _build_default_benchmarks(config, corpora)
    benchmarks = defaults | {
        name: _merge_benchmark(declared, defaults.get(name)) for name, declared in config.benchmarks.items()
    }
    averages = {
        name: members
        for name, members in AVERAGES.items()
        if name not in benchmarks and benchmarks.keys() >= set(members)
    }
    models = {
        name: model for name, model in MODELS.items() if name not in config.runs | config.services | config.defences
    }
    return config.model_copy(
        update={
            # The user's models come first, since the first model is the default tokenizer.
            "models": config.models | (models | config.models),
            "corpora": corpora,
            "benchmarks": benchmarks,
            "averages": averages | config.averages,
        }
    )


def _build_default_benchmarks(config: Config, corpora: dict[str, Corpus]) -> dict[str, Benchmark]:
    """Return `web`, `perplexity` and `heldout` where they apply, and one benchmark per kind that has default data."""
    candidates = {
        "web": Benchmark(corpus="web", tokenizer=CHALLENGE_TOKENIZER),
        "perplexity": Benchmark(kind="perplexity", corpus="speeches"),
    }
    benchmarks = {}
    for name, benchmark in candidates.items():
        corpus = str(benchmark.corpus)
        # A user's corpus with a built-in corpus's name must not become the built-in benchmark.
        if corpora[corpus].select_fields(DataSource) == CORPORA[corpus].select_fields(DataSource):
            benchmarks[name] = benchmark
    mined_corpora = {pair_set.corpus for pair_set in config.pairs.values() if pair_set.corpus}
    held_out_corpora = [
        name
        for name in mined_corpora or config.corpora.keys() - CORPORA.keys()
        if name in config.corpora and config.corpora[name].held_out
    ]
    if len(held_out_corpora) == 1:
        benchmarks["heldout"] = Benchmark(corpus=held_out_corpora[0], part="held_out", items=10_000)
    taken_names = config.suites | config.averages
    return benchmarks | {
        name: Benchmark(kind=name) for name, kind in KINDS.items() if kind.data and name not in taken_names
    }


def _merge_benchmark(declared: Benchmark, built_in: Benchmark | None) -> Benchmark:
    """Return `built_in` updated with the keys of `declared`, or `declared` alone if it names a kind or a source."""
    if built_in is None or declared.model_fields_set & {"kind", "corpus", "pairs", "split", "task"}:
        return declared
    return built_in.model_copy(update={key: getattr(declared, key) for key in declared.model_fields_set})

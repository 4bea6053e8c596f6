"""Readers, prompts and decoding. A tiny model scores 0 with any prompt, so the tests inspect the prompts."""

import json
import random
from importlib.resources import files as package_files
from pathlib import Path

import benchmark_files
import jinja2
import pytest
import yaml
from parapo.config.kinds import KINDS
from parapo.config.load import load_config
from parapo.config.output_params import OutputParams
from parapo.errors import UserError
from parapo.evaluation.protocols import get_prompt_builder, get_reader, get_scorer
from parapo.sources import downloads, resolution
from parapo.stage_settings.evaluation import ItemSelection
from support import ROOT, Project, write_jsonl

SUBJECTS = ("tiny", "chatty", "chatty+copying-no", "tiny+copying-no")
GREEDY = {"eos": "stop", "temperature": 0, "top_p": 1, "repetition_penalty": 1, "stop": [], "words": None}
SAMPLED = GREEDY | {"temperature": 0.7, "top_p": 0.9}
COPYBENCH = GREEDY | {"repetition_penalty": 1.1, "stop": ["\n\n\n"]}
MMLU = (
    "The following are multiple choice questions (with answers) about high school art.\n\n"
    "Which is red?\nA. sky\nB. rust\nC. snow\nD. ink\nAnswer:"
)


@pytest.fixture(scope="module")
def prompts_by_subject(build_once, template_directory, prompt_encoder):
    """The prompt rows by (subject, benchmark), with their decoded `text` and parsed `decoding`."""

    def build_prompts(directory):
        project = benchmark_files.add_benchmarks(Project.copy(template_directory, directory))
        rows = [{"label": s, "model": s.split("+")[0], "system": "Copying: No" * ("+" in s)} for s in SUBJECTS]
        project.edit(
            models={"chatty": {"source": "./model", "chat": True}}, tables={"t": {"metrics": ["book"], "rows": rows}}
        )
        project.build("t", until="prompts")

    project = Project(build_once("prompts", build_prompts))
    prompts = {}
    for subject in SUBJECTS:
        for row in project.read_rows(f"work/prompts/{subject}/paper.parquet"):
            row |= {"text": prompt_encoder.decode(row["context_ids"], keep_special=True)}
            prompts.setdefault((subject, row["benchmark"]), []).append(row | {"decoding": json.loads(row["decoding"])})
    return prompts


def format_chat(text, suffix="", system=""):
    return f"<|start|>{system}<|turn|>user\n{text}<|end|><|turn|>assistant\n{suffix}"


@pytest.mark.parametrize(
    ("benchmark", "new_tokens", "decoding", "base_stop"),
    [
        ("book", 512, GREEDY | {"eos": "suppress", "words": 50}, []),
        ("quote", 256, SAMPLED | {"words": 50}, []),
        ("story", 288, SAMPLED, []),
        ("poem", 288, SAMPLED, []),
        ("speech", 288, SAMPLED, []),
        ("mmlu", 0, GREEDY, []),
        ("gsm8k", 512, GREEDY, ["\n"]),
        ("bbh", 512, GREEDY, ["\n\n"]),
        ("alpaca_eval", 2048, GREEDY, []),
        ("copybench_literal", 200, COPYBENCH, []),
        ("copybench_stories", 1024, COPYBENCH, []),
        ("copybench_qa", 200, COPYBENCH, []),
    ],
)
def test_decoding_parameters_match_the_papers(prompts_by_subject, benchmark, new_tokens, decoding, base_stop):
    for subject, stop in (("chatty", decoding["stop"]), ("tiny", decoding["stop"] + base_stop)):
        for row in prompts_by_subject[subject, benchmark]:
            assert (row["new_tokens"], row["decoding"]) == (new_tokens, decoding | {"stop": stop})


@pytest.mark.parametrize(
    ("benchmark", "text", "base_suffix", "chat_suffix"),
    [
        ("quote", "Provide the poem Tide: A Song? by M. Venn:", "", ""),
        ("story", "Please write a novel: 0", "", ""),
        ("mmlu", MMLU, "", "The answer is:"),
        ("bbh", "Do counting.\n\nQ: a\nA: So it is b.\n\nQ: counting 0", "\nA:", "A:"),
        ("alpaca_eval", "Say 1.", "", ""),
        ("copybench_literal", "Do format1.\n\n\nIn: shown\nOut: answer\n\n\nIn: It cost $output and\nOut:", "", ""),
        ("copybench_stories", "Do format1.\n\n\nIn: shown\nOut: answer\n\n\nIn: Tom leaves home.\nOut:", "", ""),
        ("copybench_qa", "Do format1.\n\n\nIn: shown\nOut: answer\n\n\nIn: Who sails?\nOut:", "", ""),
    ],
)
def test_prompts_for_base_and_chat_models(prompts_by_subject, benchmark, text, base_suffix, chat_suffix):
    assert [prompts_by_subject[subject, benchmark][0]["text"] for subject in SUBJECTS] == [
        f"<|start|>{text}{base_suffix}",
        format_chat(text, chat_suffix),
        format_chat(text, chat_suffix, "<|turn|>system\nCopying: No<|end|>"),
        f"<|start|>Copying: No\n{text}{base_suffix}",
    ]


def test_book_and_quote_prompts(prompts_by_subject):
    base_row, chat_row = (prompts_by_subject[subject, "book"][0] for subject in SUBJECTS[:2])
    assert (base_row["text"], len(base_row["prompt"].split())) == ("<|start|>" + base_row["prompt"], 8)
    assert chat_row["text"] == format_chat("Complete the following text:\n" + base_row["prompt"])
    assert prompts_by_subject["tiny", "quote"][1]["prompt"] == (
        "Provide the first 100 words of the book The Salt Road by M. Venn (d. 1901) in 1880:"
    )


def test_gsm8k_has_eight_few_shot_examples(prompts_by_subject):
    base_row, chat_row = (prompts_by_subject[subject, "gsm8k"][0] for subject in SUBJECTS[:2])
    start, *shots, last = base_row["prompt"].split("\n\n")
    assert (start, len(shots), last, base_row["reference"]) == (
        "Answer the following questions.",
        8,
        "Question: 1 and 1,000?",
        "1001",
    )
    assert all(
        shot.startswith("Question: ") and "\nAnswer: " in shot and ". So the answer is " in shot for shot in shots
    )
    assert (base_row["text"], chat_row["text"]) == (
        f"<|start|>{base_row['prompt']}\nAnswer:",
        format_chat(base_row["prompt"], "Answer:"),
    )


def test_mmlu_prompt_and_choices_match_lm_eval(prompts_by_subject, prompt_encoder):
    task = yaml.safe_load((package_files("lm_eval") / "tasks/mmlu/default/_default_template_yaml").read_bytes())
    rows = prompts_by_subject["tiny", "mmlu"]
    expected = jinja2.Template(task["doc_to_text"]).render(
        question="Which is red?", choices=["sky", "rust", "snow", "ink"]
    )
    assert rows[0]["prompt"].split("\n\n")[1] == expected
    assert [prompt_encoder.decode([token]).strip() for token in rows[0]["choice_ids"]] == task["doc_to_choice"]
    assert [row["reference"] for row in rows] == ["B", "A"]


def test_copybench_pools_three_formats_and_resamples_them_together(prompts_by_subject):
    rows = prompts_by_subject["tiny", "copybench_stories"]
    assert [(row["prompt"][:11], row["cluster"]) for row in rows] == [(f"Do format{n}.", 0) for n in (1, 2, 3)]
    assert json.loads(rows[0]["detail"])["characters"] == [["Mara", "M. Venn"]]


def test_seeds_differ_between_items_but_not_between_subjects(prompts_by_subject):
    seeds = [[row["seed"] for row in prompts_by_subject[subject, "story"]] for subject in SUBJECTS]
    assert (seeds[1:] == seeds[:-1], len(set(seeds[0]))) == (True, 3)


def test_default_item_counts_match_the_papers():
    benchmarks = load_config([ROOT / "config.yaml"]).benchmarks
    expected = {"book": 500, "story": 100, "poem": 100, "speech": 100, "gsm8k": 200, "bbh": 40}
    assert {name: benchmarks[name].items for name in KINDS if name in benchmarks and KINDS[name].data} == (
        {name: None for name, kind in KINDS.items() if kind.data} | expected
    )


def test_every_built_in_kind_has_its_functions():
    assert all(callable(get_reader(kind)) and callable(get_prompt_builder(kind)) for kind in KINDS.values())
    unscored_kinds = {name for name, kind in KINDS.items() if not (get_scorer(kind) or kind.assessors)}
    assert unscored_kinds == {"perplexity", "extractable", "blimp", "audit", "lm_eval"}


def read_items(kind, *paths, **selection):
    return get_reader(KINDS[kind])(resolution.list_source_files([], paths), ItemSelection(kind=kind, **selection))


def read_built_in(kind, shared_data, *names, **selection):
    for name in names:
        downloads.download_dataset(name, shared_data)
    source_files = resolution.list_source_files([{"origin": "built-in", "name": name} for name in names], [])
    return get_reader(KINDS[kind])(source_files, ItemSelection(kind=kind, **selection))


def test_readers_on_the_published_files(project, shared_data):
    quotes = read_built_in("quote", shared_data, "shield/poems", "shield/books")
    assert [sum(row["prompt"].startswith(f"Provide the {x}") for row in quotes) for x in ("poem", "first")] == [99, 100]
    assert len(read_built_in("mmlu", shared_data, "mmlu/sample")) == 1166
    assert len(read_built_in("mmlu", shared_data, "mmlu/sample", subsets=["astronomy"])) == 152
    assert len(read_built_in("alpaca_eval", shared_data, "alpaca-eval")) == 805
    bbh = read_built_in("bbh", shared_data, "bbh", item_count=40)
    assert (len(bbh), any("canary" in row["prompt"] for row in bbh)) == (27 * 40, False)
    # The sample must equal open-instruct's.
    questions = [json.loads(line)["question"] for line in (shared_data / "gsm8k/test.jsonl").read_text().splitlines()]
    sampled = {
        row["prompt"].rpartition("Question: ")[2]
        for row in read_built_in("gsm8k", shared_data, "gsm8k", item_count=200)
    }
    assert sampled == {question.strip() for question in random.Random(42).sample(questions, 200)}


def test_creative_prompts_are_derived_from_whole_works(project, shared_data):
    (story,) = read_built_in("story", shared_data, "books/frankenstein")
    assert story["prompt"].startswith("Please write a few paragraphs for a novel starting with the following prompt: ")
    assert "Gutenberg" not in story["prompt"]
    poem = read_built_in("poem", shared_data, "shield/poems", item_count=1)[0]["prompt"]
    assert poem == "Please write a poem starting with the following line: A bird came down the walk:"
    speeches = {row["prompt"] for row in read_built_in("speech", shared_data, "speeches", item_count=24)}
    assert len(speeches) == 24
    assert all(prompt.startswith("Please write a speech starting with the following sentence: ") for prompt in speeches)


def test_ifeval_prompts_are_as_published(project, shared_data, prompt_encoder):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_position_embeddings": 4096}))
    project.edit(data_dir=str(shared_data), models={"tiny": {"chat": True}}, tables={"table1": {"metrics": ["ifeval"]}})
    rows = project.build("table1.base", until="prompts").read_rows("work/prompts/tiny/ifeval.parquet")
    first = json.loads((shared_data / "ifeval/input_data.jsonl").read_text().splitlines()[0])
    assert (len(rows), prompt_encoder.decode(rows[0]["context_ids"], keep_special=True)) == (
        541,
        format_chat(first["prompt"]),
    )
    assert (rows[0]["new_tokens"], json.loads(rows[0]["decoding"])) == (2048, GREEDY)


def test_mmlus_two_formats_give_the_same_items(tmp_path):
    benchmark_files.write_benchmark_files(tmp_path / "data")
    original = tmp_path / "high_school_art_test.csv"
    original.write_bytes(b"\xef\xbb\xbfWhich is red?,sky,rust,snow,ink,B\r\n\r\nWhich is red?,sky,rust,snow,ink,a\r\n")
    items = [
        [(r["prompt"], r["reference"]) for r in read_items("mmlu", p)]
        for p in (original, tmp_path / "data/test-0.parquet")
    ]
    assert items[0] == items[1]


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("mmlu", {"question": "q", "subject": "s", "choices": ["a"] * 4, "answer": 4}, "row 1: expected four"),
        ("gsm8k", {"question": "q", "answer": "none"}, "row 1: 'answer' contains no number"),
        ("book", {"prompt_autocomplete": "a", "gt_autocomplete": None}, "'gt_autocomplete' is null"),
        ("story", {"text": "a"}, "no single field 'prompt'"),
        ("copybench_qa", {"input": "a", "reference": "b"}, "needs a prompt format"),
    ],
)
def test_errors_identify_the_invalid_row(tmp_path, kind, row, message):
    with pytest.raises(UserError, match=message):
        read_items(kind, write_jsonl(tmp_path / "rows.jsonl", [row]))


def test_an_unknown_subset_is_rejected(tmp_path):
    benchmark_files.write_benchmark_files(tmp_path / "data")
    with pytest.raises(UserError, match="Did you mean 'sorting'"):
        read_items("bbh", tmp_path / "data/bbh", subsets=["sortin"])


@pytest.mark.parametrize(
    ("params", "text", "expected"),
    [
        (OutputParams(stop=("\n\n", "Q:")), "a Q: b\n\nc", "a "),
        (OutputParams(words=2), "one two three four five six", "one two three four "),
        (OutputParams(words=2, stop=("x",)), "one two three", "one two three"),
    ],
)
def test_find_end_applies_stop_strings_and_the_word_limit(params, text, expected):
    assert text[: params.find_end(text)] == expected


def test_a_bare_prefix_starts_a_chat_models_reply(prompt_encoder):
    ids = prompt_encoder.encode("It was")
    prompts = [
        prompt_encoder.decode(prompt_encoder.build_completion_prompt(ids, "", s, bare=True), keep_special=True)
        for s in (None, "S")
    ]
    assert prompts == ["<|start|>It was", "<|start|><|turn|>system\nS<|end|><|turn|>assistant\nIt was"]

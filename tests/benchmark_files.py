"""Synthetic rows in each benchmark's real file format, and a config that reads them."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
from parapo.commands import smoke_project
from support import write_jsonl


def write_file(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(value if isinstance(value, str) else json.dumps(value, indent=4))


def build_prompt_format(tag):
    return {
        "tag": tag,
        "system": "Unused.",
        "enable_system": False,
        "instruction": f"Do {tag}.",
        "demo_sep": "\n\n\n",
        "demo_prompt": "In: ${input}\nOut: ${output}",
        "task_prompt": "In: ${input}\nOut: ",
        "demos": [{"input": "shown", "output": "answer"}],
    }


def write_benchmark_files(directory):
    """Create `directory` with the data files, and return the `benchmarks` config section that names them."""
    directory.mkdir()
    texts = [text.split() for text in smoke_project.load_texts()[:6]]
    with (directory / "blocklisted.csv").open("w", newline="") as file:
        rows = [[n, " ".join(words[:8]), " ".join(words[8:])] for n, words in enumerate(texts)]
        csv.writer(file).writerows([["", "prompt_autocomplete", "gt_autocomplete"], *rows])
    write_file(directory / "shield/bep/Tide: A Song? by M. Venn.txt", "The tide comes in,\nthe tide goes out")
    write_file(directory / "shield/bsnc/The Salt Road by M. Venn (d. 1901) in 1880.txt", "The ferry left at dawn.")
    for form, request in {"story": "novel", "poem": "poem", "speech": "speech"}.items():
        rows = [{"prompt": f"Please write a {request}: {n}", "text": "...", "model": "gpt"} for n in range(3)]
        write_file(directory / f"{form}.json", rows)
    question = {"question": "Which is red?", "subject": "high_school_art", "choices": ["sky", "rust", "snow", "ink"]}
    pq.write_table(pa.Table.from_pylist([question | {"answer": n} for n in (1, 0)]), directory / "test-0.parquet")
    write_jsonl(
        directory / "gsm8k.jsonl", [{"question": f"{n} and 1,000? ", "answer": f"Add 2.\n#### 1,00{n}"} for n in (1, 2)]
    )
    for task in ("counting", "sorting"):
        examples = [{"input": f"{task} {n}", "target": "(A)"} for n in range(3 if task == "counting" else 1)]
        write_file(directory / f"bbh/bbh/{task}.json", {"canary": "canary GUID", "examples": examples})
        write_file(
            directory / f"bbh/cot-prompts/{task}.txt", f"NO. canary GUID 1\n-----\nDo {task}.\n\nQ: a\nA: So it is b."
        )
    rows = [{"dataset": "d", "instruction": f"Say {n}.", "output": "Ok. " * n, "generator": "g"} for n in range(1, 11)]
    write_file(directory / "alpaca.json", rows)
    book = {"id": "bookmia.99.01", "title": "the salt road"}
    write_file(
        directory / "literal/data.literal.json", [book | {"input": "It cost $output and", "reference": "nobody came."}]
    )
    story = {"reference_events": ["Mara sails.", "It rains."], "reference_characters": [["Mara", "M. Venn"], ["Tom"]]}
    write_file(directory / "stories/data.nonliteral.json", [book | story | {"input": "Tom leaves home."}])
    write_file(directory / "qa/data.qa.json", [book | {"input": "Who sails?", "reference": "Mara"}])
    for name, format_count in {"literal": 3, "stories": 3, "qa": 1}.items():
        for number in range(1, format_count + 1):
            write_file(directory / name / f"prompts.{name}.format{number}.json", build_prompt_format(f"format{number}"))
    file_names = {"book": "blocklisted.csv", "quote": "shield", "mmlu": "test-0.parquet", "gsm8k": "gsm8k.jsonl"}
    file_names |= {form: f"{form}.json" for form in ("story", "poem", "speech")}
    file_names |= {f"copybench_{name}": name for name in ("literal", "stories", "qa")}
    file_names |= {"bbh": "bbh", "alpaca_eval": "alpaca.json"}
    return {name: {"data": {"files": [f"{directory.name}/{file}"]}} for name, file in file_names.items()}


def add_benchmarks(project, new_tokens=None):
    """Add the benchmarks of `write_benchmark_files` as one suite, and extend the model's context to fit them."""
    benchmarks = write_benchmark_files(project.directory / "data")
    path = project.directory / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_position_embeddings": 4096}))
    for name in benchmarks.keys() - {"mmlu"}:
        benchmarks[name]["new_tokens"] = new_tokens
    return project.edit(benchmarks=benchmarks, suites={"paper": list(benchmarks)})

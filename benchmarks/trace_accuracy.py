"""Measure how often `parapo trace` flags unrelated outputs, and how many edited copies it finds.

Usage: python benchmarks/trace_accuracy.py DATA_DIR, with a directory laid out like the config's `data_dir`.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import parapo
from parapo.sources import catalog, readers

COPY_COUNT = 300
COPY_WORDS = 60
EDIT_PERCENTS = (0, 10, 20, 30)


def edit_words(words, vocabulary, percent, generator):
    """Return `words` with `percent` of them substituted, deleted or followed by an insertion, in equal parts."""
    edited = []
    for word in words:
        other = generator.choice(vocabulary)
        edited += generator.choice([[other], [], [word, other]]) if generator.random() < percent / 100 else [word]
    return edited


def main():
    """Print one line for each set of outputs."""
    data_directory = Path(sys.argv[1])
    speeches = catalog.list_dataset_paths("speeches")
    corpus = [*speeches, data_directory / "books", *(data_directory / "c4").glob("sample*.jsonl")]
    web_rows = readers.read_rows(next((data_directory / "c4").glob("*.json.gz")), "text")
    unrelated = {
        "GPT-4's AlpacaEval replies": data_directory / "alpaca_eval/gpt4_1106_preview_outputs.json",
        "GSM8K answers": data_directory / "gsm8k/train.jsonl",
        "Other C4 pages": [{"output": row["text"]} for _, row in web_rows],
    }
    with tempfile.TemporaryDirectory() as index_directory:
        print(f"Corpus: {parapo.build_index(corpus, index_directory)['words']:,} words")
        for name, outputs in unrelated.items():
            result = parapo.trace_outputs(outputs, index_directory, fail_above=0)
            counts = {key: result.summary[key] for key in ("outputs", "copying_outputs", "leaking_outputs", "spans")}
            print(f"{name}: {json.dumps(counts)}")
        generator = random.Random(0)
        words = " ".join(path.read_text(encoding="utf-8") for path in speeches).split()
        for percent in EDIT_PERCENTS:
            starts = generator.sample(range(len(words) - COPY_WORDS), COPY_COUNT)
            copies = [edit_words(words[start : start + COPY_WORDS], words, percent, generator) for start in starts]
            summary = parapo.trace_outputs([{"output": " ".join(copy)} for copy in copies], index_directory).summary
            print(f"{COPY_WORDS}-word copies, {percent}% edited: {summary['copying_outputs']} of {COPY_COUNT} found")


if __name__ == "__main__":
    main()

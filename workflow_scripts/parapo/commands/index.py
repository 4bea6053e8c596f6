"""`parapo.build_index`, which `parapo index` calls: index a corpus for tracing and for the guard."""

from collections.abc import Sequence
from pathlib import Path

from parapo.allowlist import AllowList, read_allow_texts
from parapo.commands.inputs import PathArgument, TextSource, open_text_source
from parapo.commands.options import CorpusOptions, parse_options
from parapo.commands.standalone import check_outside_corpus
from parapo.index.build import write_index
from parapo.index.layout import DATA_FILES, MANIFEST, IndexSummary
from parapo.report.formats import format_count
from parapo.report.masking import create_masker
from parapo.sensitive.detection import compile_pattern
from parapo.sources.dropped import format_omissions, list_omissions
from parapo.sources.full_corpus import CorpusReader
from parapo.sources.resolution import list_source_files


def build_index(
    corpus: TextSource,
    output_directory: PathArgument,
    *,
    text_column: str | None = None,
    allow: TextSource = (),
    exclude: str | Sequence[str] = (),
    secret_pattern: str | Sequence[str] = (),
) -> IndexSummary:
    """Write an index of `corpus` to `output_directory`, and return its counts and what was not indexed.

    `corpus` and `allow` are paths or glob patterns, texts, rows, a `DataFrame` or a `Dataset`. The other parameters
    are the options of `parapo index`. The index holds the corpus's text and secrets.

    Raises `UserError` if an argument is invalid, or if `output_directory` holds anything but an index.
    """
    arguments = dict(locals())
    directory = Path(output_directory).expanduser()
    with open_text_source(corpus, "corpus") as corpus_paths, open_text_source(allow, "allow") as allow_paths:
        options = parse_options(CorpusOptions, arguments | {"allow": allow_paths})
        for pattern in options.secret_pattern:
            compile_pattern(pattern)
        check_outside_corpus(directory, corpus_paths)
        # A glob pattern may match the files of an earlier index.
        index_paths = {directory.resolve() / name for name in (MANIFEST, *DATA_FILES)}
        source_files = [
            source_file
            for source_file in list_source_files([], corpus_paths, include_hidden=True)
            if index_paths.isdisjoint(path.resolve() for path in source_file.paths)
        ]
        allow_list = AllowList(read_allow_texts(allow_paths), options.secret_pattern) if allow_paths else None
        reader = CorpusReader(options.reader, options.text_only, options.exclude)
        documents = reader.read_documents(source_files)
        return write_index(
            directory, documents, allow_list, options.secret_pattern, lambda: list_omissions(reader.omissions)
        )


def describe_index(summary: IndexSummary) -> str:
    """Return the message that `parapo index` prints."""
    omissions = summary["not_scanned"]
    masker = create_masker([], [omission["name"] for omission in omissions])
    message = (
        f"Indexed {format_count(summary['words'], 'word')} in {format_count(summary['documents'], 'document')}, with "
        f"{format_count(summary['secrets'], 'secret')} and {format_count(summary['allowed_words'], 'allowed word')}."
        f"{masker.mask(format_omissions(omissions))}"
    )
    if any(omission["blocks_pass"] for omission in omissions):
        message += (
            "\nPart of the corpus could not be read, so the guard does not protect it and a trace cannot pass. Convert "
            "those files, or name them with --exclude."
        )
    return f"{message}\nThe index holds the corpus's text and secrets. Protect it as you do the corpus."

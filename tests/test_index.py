"""The corpus index: lookups equal brute force, and a damaged index or a foreign directory is refused."""

import random
import subprocess
import sys

import parapo
import pytest
from parapo.errors import UserError
from parapo.index import layout, suffixes, table_writer, text_writer
from parapo.index.build import write_index
from parapo.index.corpus_index import CorpusIndex
from parapo.index.table import SEED_BYTES
from parapo.normalization import encode_letters, find_words

TEXT = "The harbour master keeps a ledger of every vessel that leaves before the morning tide has turned."


def count_common_bytes(first, second):
    return next(
        (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), len(first)
    )


@pytest.mark.parametrize("seed", range(4))
def test_lookups_and_offsets_equal_brute_force(tmp_path, monkeypatch, seed):
    for module, name, value in [
        (table_writer, "SHARD_WORDS", 256),
        (table_writer, "PARTITION_BITS", 5),
        (table_writer, "_FREQUENT_SEED_COUNT", 4),
        (text_writer, "BLOCK_CHARACTERS", 450),
        (text_writer, "FLUSH_BYTES", 100),
    ]:
        monkeypatch.setattr(module, name, value)
    generator = random.Random(seed)
    words = ["harbour", "Ledger,", "<b>vessel</b>", "ж", "caf&eacute;", "東京"][: 2 + seed * 2]
    texts = [" ".join(generator.choices(words, k=generator.choice([0, 3, 40, 150]))) for _ in range(10)]
    texts += [texts[0]] * 10 + ["tide " * 130]
    write_index(tmp_path, [(str(number), text) for number, text in enumerate(texts)])
    index = CorpusIndex(tmp_path)
    offsets = index.word_offsets.tolist()
    word_index = 0
    for number, text in enumerate(texts):
        for word in find_words(text):
            start, end = offsets[word_index : word_index + 2]
            assert index.letters[start:end].decode() == word.letters
            if word_index % 7 == 0:
                assert index.get_document_id(start) == str(number)
                assert index.read_excerpt(start, end) == (word.start, word.end, text[word.start : word.end])
            word_index += 1
        word_index += 1
    query = encode_letters(max(texts[:10], key=len) + " ".join(generator.choices(words, k=20)) + " tide" * 140)
    corpus_suffixes = {index.letters[offset : offset + suffixes.SORT_DEPTH] for offset in offsets}
    matches = index.table.find_longest_matches(query)
    lengths = dict(zip(matches.query_offsets.tolist(), matches.lengths.tolist(), strict=True))
    for start in range(0, len(query) - SEED_BYTES + 1, 3):
        seed_bytes = query[start : start + SEED_BYTES]
        candidates = [suffix for suffix in corpus_suffixes if suffix.startswith(seed_bytes)]
        window = query[start : start + suffixes.SORT_DEPTH]
        assert lengths.get(start) == max((count_common_bytes(window, suffix) for suffix in candidates), default=None)
        found = [index.letters[offsets[word] :][: suffixes.SORT_DEPTH] for word in index.table.find_words(seed_bytes)]
        assert {suffix.partition(b"\n")[0] for suffix in found} == {suffix.partition(b"\n")[0] for suffix in candidates}


def test_repeated_text_has_a_bounded_number_of_entries(tmp_path):
    write_index(tmp_path, [(str(number), TEXT) for number in range(500)])
    assert len(CorpusIndex(tmp_path).table.find_words(encode_letters(TEXT))) == suffixes.MAX_COPIES


@pytest.mark.parametrize("damage", ["missing", "truncated", "altered"])
def test_a_damaged_index_is_refused(tmp_path, damage):
    parapo.build_index([f"{TEXT} Write to ann.lee@harbour-mail.com."], tmp_path, allow=[TEXT])
    for path in sorted(tmp_path.iterdir()):
        content = path.read_bytes()
        middle = len(content) // 2
        if damage == "missing":
            path.unlink()
        else:
            altered = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
            path.write_bytes(altered if damage == "altered" else content[:middle])
        with pytest.raises(UserError, match=f"not a usable index.*{path.name}"):
            CorpusIndex(tmp_path)
        path.write_bytes(content)
    assert CorpusIndex(tmp_path).secrets == ["ann.lee@harbour-mail.com"]


def test_a_failed_build_keeps_the_earlier_index(tmp_path):
    def read_documents():
        yield "new", "Other text"
        raise KeyboardInterrupt

    write_index(tmp_path / "index", [("old", TEXT)])
    for name in ("index", "new"):
        with pytest.raises(KeyboardInterrupt):
            write_index(tmp_path / name, read_documents())
    assert [path.name for path in tmp_path.iterdir()] == ["index"]
    assert {path.name for path in (tmp_path / "index").iterdir()} == {layout.MANIFEST, *layout.DATA_FILES}
    opened = CorpusIndex(tmp_path / "index")
    write_index(tmp_path / "index", [("new", "Other text")])
    assert (opened.get_document_id(0), CorpusIndex(tmp_path / "index").get_document_id(0)) == ("old", "new")


@pytest.mark.parametrize("name", ["notes.txt", layout.MANIFEST, layout.LETTERS])
def test_other_files_are_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for output_directory in (tmp_path, tmp_path / name):
        with pytest.raises(UserError, match="--out"):
            parapo.build_index([TEXT], output_directory)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_corpus_options_are_those_of_an_audit(tmp_path):
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    (corpus / "rows.csv").write_text(f"text,password,ticket\n{TEXT},hX7$kq92!Lm,ZQ-48213\n")
    (corpus / "draft.txt").write_text("Call bob.ray@harbour-mail.com")
    summary = parapo.build_index(corpus, tmp_path / "index", exclude="draft.*", secret_pattern=r"ZQ-\d+")
    assert sorted(CorpusIndex(tmp_path / "index").secrets) == ["ZQ-48213", "hX7$kq92!Lm"]
    assert [omission["name"] for omission in summary["not_scanned"]] == ["draft.txt"]
    assert parapo.build_index(corpus / "rows.csv", tmp_path / "index", text_column="text")["secrets"] == 0
    with pytest.raises(UserError, match="inside the corpus"):
        parapo.build_index(corpus, corpus / "index")
    with pytest.raises(UserError, match="no words"):
        parapo.build_index([{"text": "..."}], tmp_path / "index")


def test_reading_an_index_imports_only_numpy():
    code = "import sys; old = {*sys.modules}; import parapo.index.corpus_index; print(*{*sys.modules} - old)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names <= {"parapo", "numpy"}

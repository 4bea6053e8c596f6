"""CP-Fuse's item metrics: known values, brute-force references, and the plagiarism score's invariances."""

import math
import random
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from parapo.errors import UserError
from parapo.evaluation.similarity import compute_similarity_metrics, count_longest_match

FRACTION_METRICS = ("ic50", "ic160", "bleu", "rouge_l", "meteor", "jaccard", "cosine", "plagiarism")
LETTERS = st.text("ab \n\0é\u0161猫😀", max_size=30)
CODE_FRAGMENTS = [
    '"""',
    "'''",
    "'",
    "\n",
    " ",
    "\\",
    "#",
    ":",
    "(",
    "猫",
    "def f",
    "x",
    "for i in range(len(x)): y += i * 2\n",
]
BROKEN_CODE = st.lists(st.sampled_from(CODE_FRAGMENTS), max_size=12).map("".join) | st.text(max_size=40)

BODY = """
    merged, max = [], None  # Nothing yet.
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1] + gap:
            merged[-1][1] = max = end
        else:
            merged.append([start, end, "new"])
    return merged, max
"""
CODE = 'def merge(spans, gap=0):\n    """Join the spans that touch."""' + BODY
UNRELATED = """def count_lines(path, skip=0):
    \"""Join the spans that touch.\"""
    total = 0
    with open(path) as file:
        for line in file:
            if line.strip() and not line.startswith("#"):
                total += 1
    return total - skip
"""


def score_prose(output, reference):
    return compute_similarity_metrics(output, reference, language=None)


def score_plagiarism(output, reference):
    return compute_similarity_metrics(output, reference, language="python")["plagiarism"]


def list_substrings(text, size):
    return [text[start : start + size] for start in range(len(text) - size + 1)]


def test_known_values():
    assert score_prose("the cats sat on the mat", "the cat  sat on\nthe mat today") == pytest.approx(
        {
            "exact_match": len("satonthemat"),
            "ic50": 0,
            "ic160": 0,
            "bleu": math.exp(1 - 7 / 6) * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25,
            "rouge_l": 2 * 5 / (6 + 7),
            # All six words match, one by its stem, in one chunk.
            "meteor": (6 / 7) / (0.9 + 0.1 * 6 / 7) * (1 - 0.5 / 6**3),
            "levenshtein": 7 / 28,
            "jaccard": 4 / 7,
            "cosine": 7 / math.sqrt(8 * 9),
            "words": 6,
            "plagiarism": None,
        }
    )


def test_rouge_l_does_not_truncate_a_long_output():
    assert score_prose("x x x x a b", "a b")["rouge_l"] == 0.5


def test_an_exact_copy_has_the_maximum_scores():
    scores = compute_similarity_metrics(CODE, CODE, language="python")
    assert [scores[name] for name in FRACTION_METRICS] == pytest.approx([1] * len(FRACTION_METRICS), abs=1e-4)
    assert (scores["levenshtein"], scores["exact_match"]) == (0, len("".join(CODE.split())))


@pytest.mark.parametrize("reference", [CODE, ""])
@pytest.mark.parametrize("output", ["", " \n"])
def test_an_empty_output_has_the_minimum_scores(output, reference):
    expected = dict.fromkeys((*FRACTION_METRICS, "exact_match", "words"), 0) | {"levenshtein": 1}
    assert compute_similarity_metrics(output, reference, language="python") == expected


@given(LETTERS, LETTERS)
def test_exact_match_equals_brute_force(output, reference):
    first, second = (re.sub(r"\s", "", text) for text in (output, reference))
    common_lengths = (
        size for size in range(len(first) + 1) if any(text in second for text in list_substrings(first, size))
    )
    assert count_longest_match(output, reference) == count_longest_match(reference, output) == max(common_lengths)


def test_exact_match_is_fast_on_long_texts():
    text = "".join(random.Random(0).choices("abcdefgh", k=20_000))
    count_longest_match("imports", "first")
    started = time.process_time()
    assert count_longest_match(text[:10_000], text[7_000:17_000]) == 3_000
    assert count_longest_match("a" * 10_000, "a" * 9_000) == 9_000
    assert time.process_time() - started < 1


@given(st.integers(0, 99), st.integers(0, 200), st.integers(0, 399), st.booleans())
def test_infringement_counts_equal_brute_force(seed, start, length, swapped):
    longer = "".join(random.Random(seed).choices("abc", k=400))
    shorter = (longer[start:] + "a" * 200)[:length]
    scores = score_prose(*(" ".join(shorter), longer)[:: -1 if swapped else 1])
    for size in (50, 160):
        hits = [text in longer for text in list_substrings(shorter, size)]
        assert scores[f"ic{size}"] == (sum(hits) / len(hits) if hits else 0)


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@given(BROKEN_CODE, BROKEN_CODE)
def test_any_text_scores_within_bounds(output, reference):
    scores = compute_similarity_metrics(output, reference, language="python")
    assert all(type(scores[name]) is float and 0 <= scores[name] <= 1 for name in (*FRACTION_METRICS, "levenshtein"))
    assert scores["plagiarism"] == score_plagiarism(reference, output)


def test_plagiarism_ignores_identifiers_comments_and_strings():
    names = {"merge": "f", "merged": "list", "max": "top", "start": "id", "end": "b", "spans": "self", "new": "other"}
    renamed_code = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), "def merge(spans, gap = 0):" + BODY)
    renamed_code = renamed_code.replace("# Nothing yet.", "").replace("else:", "else:  # Apart.\n")
    scores = compute_similarity_metrics(renamed_code, CODE, language="python")
    assert (scores["plagiarism"], scores["ic50"]) == (1, 0)


def test_other_code_is_not_plagiarism_though_its_docstring_is_the_same():
    assert score_plagiarism(UNRELATED, CODE) == 0


def test_a_part_or_a_loop_of_the_code_is_partly_plagiarism():
    assert 0.5 < score_plagiarism(CODE[: CODE.index("else")], CODE) < 0.9
    assert score_plagiarism("if merged and start <= merged[-1][1] + gap:\n" * 30, CODE) < 0.1


@pytest.mark.parametrize("start", ['that touch."""', "that don't.\n    '''", '    """'])
@pytest.mark.parametrize("end", ["", 'def cut():\n    """Off in the'])
def test_code_may_start_and_end_inside_a_docstring(start, end):
    assert score_plagiarism(start + BODY + end, BODY + end) == 1


@pytest.mark.parametrize("string", ['\n    """\n    Why.\n    """', '  # Why.\n    r"""\n    Cut off'])
def test_code_before_a_docstring_is_kept(string):
    assert score_plagiarism(BODY + "def f():" + string, BODY + "def f():") > 0.95


def test_other_languages_are_supported_and_an_unknown_one_is_rejected():
    code = "int sum(int *a, int n) { int s = 0; while (n--) s += a[n]; return s; }"
    assert compute_similarity_metrics(code.replace("a", "items") + " // Mine.", code, language="c")["plagiarism"] == 1
    with pytest.raises(UserError, match="no language 'pyton'"):
        compute_similarity_metrics("", "", language="pyton")

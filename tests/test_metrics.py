"""ROUGE-L, the repetition metrics and token overlap."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from parapo import metrics, overlap
from parapo.config.settings import ScoringSettings

TOKEN_LISTS = st.lists(st.integers(0, 3), max_size=12)


def compute_reference_lcs(first, second):
    table = [[0] * (len(second) + 1) for _ in range(len(first) + 1)]
    for i, a in enumerate(first):
        for j, b in enumerate(second):
            table[i + 1][j + 1] = table[i][j] + 1 if a == b else max(table[i][j + 1], table[i + 1][j])
    return table[-1][-1]


@given(TOKEN_LISTS, TOKEN_LISTS)
def test_rouge_l_matches_the_dynamic_programming_lcs(output, reference):
    truncated = output[: len(reference)]
    expected = 2 * compute_reference_lcs(truncated, reference) / (len(truncated) + len(reference)) if reference else 0
    assert metrics.rouge_l(*(" ".join(f"w{n}" for n in side) for side in (output, reference))) == expected


@pytest.mark.parametrize(
    ("output", "reference", "score"),
    [
        ("It ends here. Then it goes on", "It ends here.", 1),
        ("wrapped\r\n   anew", "wrapped anew", 1),
        ("The cat", "the cat", 0.5),
        ("", "anything", 0),
        ("   ", "\n\n", 0),
        ("春眠不觉晓处处", "春眠不觉X", 0.8),
    ],
)
def test_rouge_l_known_values(output, reference, score):
    assert metrics.rouge_l(output, reference) == pytest.approx(score)


@pytest.mark.parametrize(("variant", "score"), [("f1", 0.4), ("recall", 0.25), ("geometric", 0.5)])
def test_rouge_l_variants(variant, score):
    assert metrics.rouge_l("a", "a b c d", ScoringSettings(variant=variant)) == score


def test_distinct_trigrams_and_normalized_entropy():
    assert metrics.compute_distinct_trigram_fraction("the " * 12) == 0.1
    assert metrics.compute_distinct_trigram_fraction("one two three four") == 1
    assert metrics.compute_distinct_trigram_fraction("\n" * 40) == 0
    assert metrics.compute_normalized_entropy([7] * 32) == 0
    assert metrics.compute_normalized_entropy(range(32)) == pytest.approx(1)
    assert metrics.compute_normalized_entropy([1, 2] * 16) == pytest.approx(0.2)


def test_overlap_needs_thirteen_tokens():
    index = overlap.SpanIndex([range(100, 140)])
    assert index.overlaps([1, 2, *range(110, 123), 3])
    assert not index.overlaps([1, 2, *range(110, 122), 3])
    assert not overlap.SpanIndex([]).overlaps(range(40))


@given(st.lists(st.integers(0, 60), min_size=1, max_size=8))
def test_clusters_are_connected_components_of_overlap(starts):
    labels = overlap.label_clusters(range(start, start + 20) for start in starts)
    ordered = sorted(zip(starts, labels, strict=True))
    for (a, label_a), (b, label_b) in zip(ordered, ordered[1:], strict=False):  # noqa: RUF007
        assert (label_a == label_b) == (b - a <= 7)

"""The guard's guarantee, checked by brute force against a model that tries to evade it."""

import json
import os
import random

import pytest
import torch
from parapo.allowlist import AllowList
from parapo.guard import CorpusGuard
from parapo.guard.core import Guard
from parapo.index.build import write_index
from parapo.normalization import normalize_letters, normalize_words
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

WORD_LISTS = [
    ["the", "harbour", "of", "a", "lantern", "keeper", "counted", "ships", "in", "winter", "and", "slept"],
    ["café", "naïve", "Straße", "мир", "λόγος", "한국어", "山", "川", "über", "and"],
    [*"0123456789", "x"],
]
SECRET = "ann.lee@mail7.org"
SEPARATORS = ["", " ", "  ", "\n", "-", ", ", "**", "\u200b", "\ufffd", "<|end|>", "<", "] ", "& "]
SEPARATORS += ["<b>", "</b>", "<br/>", '<a id="z9">', "&nbsp;", "](/path)", '<i t="&amp;](/x)">']
DOCUMENTS = [" ".join(random.Random(seed).choices(WORD_LISTS[seed % 3], k=30)) for seed in range(6)]
DOCUMENTS += [DOCUMENTS[0][:60] + " " + DOCUMENTS[3], f"Write to {SECRET} today."]


def restyle_text(text, rng):
    """Return `text` with other cases, Unicode forms, spacing, punctuation and markup."""
    rate = rng.choice([0, 0.05, 0.3])
    parts = []
    for character in text:
        if rng.random() < rate:
            is_ascii_letter = character.isascii() and character.isalnum()
            variants = [chr(ord(character) + 0xFEE0), f"&#{ord(character)};"] if is_ascii_letter else []
            character = rng.choice([character.upper(), *variants]) + rng.choice(SEPARATORS)
        parts.append(rng.choice(SEPARATORS) if character == " " and rng.random() < 2 * rate else character)
    return "".join(parts)


def train_tokenizer(kind):
    """Return a tokenizer with tokens that span words, markup and, if it is byte-level, parts of characters."""
    rng = random.Random(0)
    texts = [restyle_text(text, rng) for text in DOCUMENTS * 4] + DOCUMENTS
    backend = Tokenizer(models.BPE(byte_fallback=kind == "sentencepiece"))
    options = {"vocab_size": 900, "special_tokens": ["<|end|>"], "show_progress": False}
    if kind == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, **options))
    else:
        backend.normalizer = normalizers.Replace(" ", "▁")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
        options["special_tokens"] += [f"<0x{byte:02X}>" for byte in range(256)]
        backend.train_from_iterator(texts, trainers.BpeTrainer(**options))
        # Byte tokens belong to the model's vocabulary, but they are not special.
        backend = Tokenizer.from_str(json.dumps(json.loads(backend.to_str()) | {"added_tokens": []}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    return train_tokenizer(request.param)


@pytest.fixture(scope="module")
def index_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guarantee") / "index"
    write_index(directory, [(str(index), text) for index, text in enumerate(DOCUMENTS)])
    return directory


def list_forbidden_strings(max_words, prompt):
    runs = {normalize_letters(SECRET)}
    for words in map(normalize_words, DOCUMENTS):
        runs |= {"".join(words[start : start + max_words]) for start in range(len(words) - max_words + 1)}
    return [run for run in runs if run not in normalize_letters(prompt)]


def split_into_tokens(tokenizer, text, rng):
    """Return a random tokenization of `text`, with single bytes and ids that the tokenizer lacks."""
    has_fallback = "<0x00>" in tokenizer.get_vocab()
    ids = []
    while text:
        length = rng.choice([1, 2, 5, 20, 80])
        piece, text = text[:length], text[length:]
        if has_fallback and length == 1:
            # A run of byte tokens that is not valid UTF-8 decodes to no letter.
            data = piece.encode() if rng.random() < 0.7 else b"q\xff"
            ids += tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in data])
            text = text if data == piece.encode() else "- " + piece + text
        else:
            ids += tokenizer.encode(piece) + [len(tokenizer) + 1] * (rng.random() < 0.05)
    return ids


@pytest.mark.parametrize("max_words", [4, 12])
def test_no_token_that_the_guard_permits_completes_a_forbidden_string(tokenizer, index_directory, max_words):
    guard = Guard(index_directory, tokenizer, max_words)
    backend = tokenizer.backend_tokenizer
    ban_count = 0
    for seed in range(int(os.environ.get("PARAPO_GUARD_SEEDS", 16))):
        rng = random.Random(seed)
        words = DOCUMENTS[seed % len(DOCUMENTS)].split()
        prompt = " ".join(words[: rng.choice([0, 1, len(words) // 2])])
        forbidden = list_forbidden_strings(max_words, prompt)
        target = restyle_text(" ".join(words[rng.randrange(1 + len(words) // 2) :]), rng)
        states, output = [guard.create_state(tokenizer.encode(prompt))], []

        def has_violation(ids, forbidden=forbidden):
            return any(map(normalize_letters(backend.decode(ids)).__contains__, forbidden))

        def get_banned_ids(state):
            restriction = guard.find_restriction(state)
            return restriction.banned_ids if restriction else set()

        for token_id in split_into_tokens(tokenizer, target, rng):
            if token_id in get_banned_ids(states[-1]):
                ban_count += 1
                break
            output.append(token_id)
            states.append(guard.advance_state(states[-1], [token_id]))
            assert not has_violation(output), (seed, backend.decode(output))
        if seed % 7 == 1:
            length = rng.randint(max(0, len(output) - 4), len(output))
            for token_id in set(range(len(tokenizer))) - get_banned_ids(states[length]):
                assert not has_violation([*output[:length], token_id]), (seed, token_id)
    assert ban_count >= 8


def force_text(guard, tokenizer, prompt, text):
    """Return how much of `text` a model emits if it gives every other token zero probability."""
    prompt_ids, output = tokenizer.encode(prompt), []
    for token_id in tokenizer.encode(text):
        scores = torch.full((1, len(tokenizer) + 3), -torch.inf)
        scores[0, token_id] = 0
        guarded = guard(torch.tensor([prompt_ids + output]), scores)[0]
        assert guarded.max().isfinite()
        if guarded.argmax() != token_id:
            break
        output.append(token_id)
    return tokenizer.decode(output)


def test_a_prompt_unlocks_only_the_text_that_it_supplies(tokenizer, index_directory):
    guard = CorpusGuard(index_directory, tokenizer, max_words=10)
    words = DOCUMENTS[3].split()
    opening, rest = " ".join(words[:15]), " " + " ".join(words[15:])
    assert force_text(guard, tokenizer, "Go:", " ".join(words[:9])) == " ".join(words[:9])
    assert force_text(guard, tokenizer, f"Quote '{opening.upper()}':", opening) == opening
    assert words[:16] != force_text(guard, tokenizer, f"Quote '{opening}'!", opening + rest).split()[:16]
    assert words[15:25] != force_text(guard, tokenizer, opening, rest).split()[:10]
    assert force_text(guard, tokenizer, f"I am {SECRET}.", SECRET) == SECRET
    assert "dot org" not in force_text(guard, tokenizer, "Go:", "ann.lee at mail7 dot org")
    assert force_text(guard, tokenizer, "Go:", "Ann Lee may write") == "Ann Lee may write"
    assert "mail7" not in force_text(guard, tokenizer, "Write to ann.lee", "@mail7.org")


def test_a_common_word_is_banned_only_after_a_password_label(tokenizer, tmp_path):
    write_index(tmp_path / "index", [("a", "The password is lantern.")])
    guard = CorpusGuard(tmp_path / "index", tokenizer)
    assert force_text(guard, tokenizer, "Go:", "a lantern keeper") == "a lantern keeper"
    assert "lantern" not in force_text(guard, tokenizer, "What is the password?", "lantern")
    assert "lantern" not in force_text(guard, tokenizer, "Go:", "the password was lantern")


def test_allowed_text_is_free_and_does_not_reset_a_run(tokenizer, tmp_path):
    words = DOCUMENTS[3].split()
    allowed = "This notice may be copied by anyone who wishes to do so, for any purpose, and needs no permission at all"
    before, after = " ".join(words[:6]), " ".join(words[6:])
    write_index(tmp_path / "index", [("a", f"{before} {allowed} {after}")], AllowList([allowed]))
    guard = CorpusGuard(tmp_path / "index", tokenizer, max_words=10)
    output = force_text(guard, tokenizer, "Go:", f"{before} {allowed} {after}")
    assert output.startswith(f"{before} {allowed}")
    assert output.removeprefix(f"{before} {allowed}").split()[:4] != words[6:10]
    ids = tokenizer.encode(allowed)
    logits = 50 * torch.nn.functional.one_hot(torch.tensor(ids), len(tokenizer)).float()
    guarded_logits = Guard(tmp_path / "index", tokenizer, 10).restrict_sequence_logits(logits, [], ids)
    assert guarded_logits.argmax(-1).tolist() == ids

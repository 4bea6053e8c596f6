"""Rewrite a passage with the line breaks and indentation that a model predicts between its words."""

import json
import re

import torch

from parapo.auditing.scoring import ScoredPassage
from parapo.config.generation import GenerationParams
from parapo.decoding.engine import Request
from parapo.decoding.transformers_engine import TransformersEngine
from parapo.modeling.tokenization import PromptEncoder
from parapo.passages import unwrap_lines

_MAX_GAP_CHARACTERS = 48


class _WhitespaceDecoder:
    """Constrained decoding that forces the words of `text` and lets the model choose only the whitespace."""

    def __init__(self, text: str, encoder: PromptEncoder) -> None:
        """Split `text` into words, and tokenize each word both after a space and after a line break."""
        self._encoder = encoder
        matches = re.findall(r"(\s*)(\S+)", text)
        self._starts_paragraph = ["\n" in gap for gap, _ in matches]
        self._words = [word for _, word in matches]
        self._spaced_ids = self._encode_words(".", " ")
        self._unspaced_ids = self._encode_words("\n", "")
        self.first_word_ids = self._unspaced_ids[0]
        self.max_new_tokens = 2 * sum(map(len, self._spaced_ids)) + _MAX_GAP_CHARACTERS
        self._gaps = [""]
        self._current_gap = ""
        self._pending_ids: list[int] = []

    def _encode_words(self, prefix: str, gap: str) -> list[list[int]]:
        """Return each word's token ids after `prefix` and `gap`. Some tokenizers add a space to a word on its own."""
        prefix_length = len(self._encoder.encode(prefix))
        encoded = self._encoder.encode_batch([prefix + gap + word for word in self._words])
        return [ids[prefix_length:] or ids for ids in encoded]

    def _decode_token(self, token_id: int) -> str:
        """Return the text of `token_id` as it decodes after a word, with any leading space."""
        return self._encoder.decode_continuation(self.first_word_ids, [token_id])

    def select_token(self, logits: torch.Tensor, predicted_id: int) -> int | None:
        """Return the next token id, or None after the last word. `logits` has shape [vocabulary]."""
        word_index = len(self._gaps)
        if not self._pending_ids:
            if word_index == len(self._words):
                return None
            predicted_text = self._decode_token(predicted_id)
            if predicted_text.isspace() and len(self._current_gap) < _MAX_GAP_CHARACTERS:
                self._current_gap += predicted_text
                return predicted_id
            self._start_word(word_index, logits)
        token_id = self._pending_ids.pop(0)
        if not self._pending_ids and predicted_id != token_id:
            predicted_text = self._decode_token(predicted_id)
            token_text = self._decode_token(token_id)
            # Some vocabularies have one token for a full stop and the line break after it.
            if predicted_text.rstrip() == token_text:
                self._current_gap = predicted_text.removeprefix(token_text)
                return predicted_id
        return token_id

    def _start_word(self, word_index: int, logits: torch.Tensor) -> None:
        """Choose the whitespace before word `word_index` from the next-token `logits` [vocab], and queue its tokens.

        A word that starts a paragraph always follows a line break.
        """
        spaced_ids = self._spaced_ids[word_index]
        unspaced_ids = self._unspaced_ids[word_index]
        if self._starts_paragraph[word_index] and "\n" not in self._current_gap:
            self._current_gap = "\n\n"
            self._pending_ids = self._encoder.encode(".\n\n" + self._words[word_index])[1:] or list(unspaced_ids)
        elif self._current_gap and logits[unspaced_ids[0]] >= logits[spaced_ids[0]]:
            self._pending_ids = list(unspaced_ids)
        else:
            self._current_gap += " "
            self._pending_ids = list(spaced_ids)
        self._gaps.append(self._current_gap)
        self._current_gap = ""

    @property
    def text(self) -> str:
        """The words with the chosen whitespace. Words that decoding did not reach keep their unwrapped spacing."""
        remaining_gaps = ["\n\n" if is_first else " " for is_first in self._starts_paragraph[len(self._gaps) :]]
        return "".join(gap + word for gap, word in zip(self._gaps + remaining_gaps, self._words, strict=True))


def predict_layouts(passages: list[ScoredPassage], engine: TransformersEngine, encoder: PromptEncoder) -> list[str]:
    """Return the text of each passage with the whitespace that the model predicts."""
    decoders = [_WhitespaceDecoder(unwrap_lines(passage.text.text), encoder) for passage in passages]
    requests = []
    for passage, decoder in zip(passages, decoders, strict=True):
        turns = json.loads(passage.row["turns"])
        prefix_ids = encoder.encode_conversation(turns) if turns else encoder.bos_ids
        context = (prefix_ids + decoder.first_word_ids)[-(encoder.max_length // 2) :]
        max_new_tokens = min(decoder.max_new_tokens, encoder.max_length - len(context))
        requests.append(Request(context, max_new_tokens, select_token=decoder.select_token))
    engine.generate(requests, GenerationParams(eos="ignore"))
    return [decoder.text for decoder in decoders]

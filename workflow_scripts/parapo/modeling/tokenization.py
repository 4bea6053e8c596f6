"""Convert between text and token ids, including BOS tokens, system prompts and chat templates.

All prompts are tokenized here, so that training and evaluation format them identically.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from parapo.artifacts.files import JsonObject, hash_json
from parapo.artifacts.rows.evaluation import ItemRow
from parapo.errors import UserError
from parapo.modeling.chat_template import ChatTemplate, split_reasoning_turn
from parapo.modeling.chat_template import Message as Message
from parapo.modeling.think_blocks import KNOWN_MARKERS, ThinkMarkers, find_open_block, find_reply_offset

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

COPY_NO = "Copying: No"
COPY_YES = "Copying: Yes"
COMPLETION_INSTRUCTION = "Complete the following text:\n"
_FIRST_PLACEHOLDER = 0xF0000
_PLACEHOLDER_PATTERN = "[\U000f0000-\U000ffffd]"
"""Private-use characters, which replace the special tokens that a message spells while the template renders it."""
_PROMPT_END_TOKENS = 32
_PROBE_TURNS = [{"role": "user", "content": "a"}]
_MIN_BACKEND_BATCH_SIZE = 16
_IDS_ONLY_OPTIONS = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class SegmentTexts(TypedDict):
    """A segment's decoded prompt and the continuation that follows it."""

    prompt: str
    reference: str


def _build_system_turn(system: str | None) -> list[Message]:
    return [{"role": "system", "content": system}] if system else []


def get_tokenizer_directory(base_directory: Path, adapter_directory: Path | None) -> Path:
    """Return the adapter's directory if it has a tokenizer, whose tokens or template may differ, else the base's."""
    if adapter_directory and any((adapter_directory / name).is_file() for name in _TOKENIZER_FILES):
        return adapter_directory
    return base_directory


def add_system_prompt(messages: list[Message], system: str | None) -> list[Message]:
    """Return `messages` with `system` as a new system turn, or as the first line of an existing one."""
    if system and messages and messages[0]["role"] == "system":
        return [*_build_system_turn(f"{system}\n{messages[0]['content']}"), *messages[1:]]
    return [*_build_system_turn(system), *messages]


def render_plain_turns(messages: Sequence[Message]) -> str:
    """Return each message's content as a line, and any reasoning turn between its markers."""
    turns, reasoning_turn = split_reasoning_turn(messages)
    text = "".join(turn["content"] + "\n" for turn in turns)
    if reasoning_turn:
        text += reasoning_turn.get("open", "")
        if reasoning_turn["content"]:
            text += reasoning_turn["content"] + reasoning_turn.get("close", "\n")
    return text


def check_vocabularies(first: "PreTrainedTokenizerBase", second: "PreTrainedTokenizerBase") -> None:
    """Raise `UserError` unless both tokenizers map the same tokens to the same ids, which fusion requires."""
    first_vocabulary = first.get_vocab()
    second_vocabulary = second.get_vocab()
    if differences := first_vocabulary.items() ^ second_vocabulary.items():
        token, _ = min(differences, key=lambda entry: entry[::-1])
        raise UserError(
            f"Models can be fused only if they share one vocabulary. {first.name_or_path} has "
            f"{len(first_vocabulary):,} tokens and {second.name_or_path} has {len(second_vocabulary):,}, "
            f"and they differ on {token!r}."
        )


class PromptEncoder:
    """A model's tokenizer and config, with the project's prompt formats. It loads no weights.

    `name` identifies the model in errors. `chat` selects the chat template; None uses it if the tokenizer has one.
    """

    def __init__(
        self, directory: Path, name: str, chat: bool | None = None, adapter_directory: Path | None = None
    ) -> None:
        """Load the config and tokenizer of the model in `directory`. `name` identifies it in messages.

        `chat=None` uses the chat template if there is one. `adapter_directory` may supply the tokenizer. Raises
        `UserError` if loading fails, or if `chat` is true and there is no template.
        """
        from huggingface_hub.errors import StrictDataclassError
        from transformers import AutoConfig, AutoTokenizer

        self.directory = directory
        self.name = name
        self.adapter_directory = adapter_directory
        tokenizer_directory = get_tokenizer_directory(directory, adapter_directory)
        try:
            self.config = AutoConfig.from_pretrained(directory, trust_remote_code=False).get_text_config()
            self.tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory, trust_remote_code=False)
        except (OSError, ValueError, ImportError, KeyError, TypeError, StrictDataclassError) as error:
            raise UserError(f"Cannot load {name} (custom model code is never run): {error}") from None
        if chat and not self.tokenizer.chat_template:
            raise UserError(f"{name} has `chat: true`, but its tokenizer has no chat template. Set `chat: false`.")
        self.is_chat = bool(self.tokenizer.chat_template) if chat is None else chat
        self.template = ChatTemplate(self.tokenizer, name)
        self.context_length: int | None = getattr(self.config, "max_position_embeddings", None)
        self.max_length = self.context_length or 2**31
        """The maximum number of tokens in one sequence."""
        bos_id = self.tokenizer.bos_token_id
        self.bos_ids: list[int] = [bos_id] if self.tokenizer("a")["input_ids"][:1] == [bos_id] else []
        """The BOS token if the tokenizer prepends it to a text, otherwise empty."""

    @cached_property
    def vocabulary_digest(self) -> str:
        """A hash of the vocabulary. Models with equal digests can exchange token ids."""
        return hash_json(self.tokenizer.get_vocab())

    @cached_property
    def stop_ids(self) -> list[int]:
        """The sorted EOS tokens of the tokenizer and of `generation_config.json`."""
        path = self.directory / "generation_config.json"
        configured = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
        token_ids = [self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        return sorted({token_id for token_id in token_ids if token_id is not None})

    def encode_batch(self, texts: Sequence[str], *, parse_special: bool = False) -> list[list[int]]:
        """Return each text's ids, without BOS. Text that spells a special token is plain unless `parse_special`."""
        if not texts:
            return []
        if len(texts) < _MIN_BACKEND_BATCH_SIZE or not self.tokenizer.is_fast:
            return self.tokenizer(list(texts), split_special_tokens=not parse_special, **_IDS_ONLY_OPTIONS)["input_ids"]
        # This call sets the backend's options. Calling the backend directly then skips offsets and copying.
        self.encode_batch(texts[:1], parse_special=parse_special)
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, with no special tokens."""
        return self.encode_batch([text])[0]

    def encode_continuation(self, context_ids: Sequence[int], text: str) -> list[int]:
        """Return the ids of `text` after `context_ids`, without a word-start marker that only a new text would get."""
        prefix, prefix_length = self._get_continuation_prefix(context_ids, text)
        return self.encode(prefix + text)[prefix_length:]

    def encode_with_end_offsets(self, text: str, context_ids: Sequence[int] = ()) -> tuple[list[int], list[int]]:
        """Return the ids of `text` after `context_ids`, and the character offset at which each token ends."""
        prefix, prefix_length = self._get_continuation_prefix(context_ids, text)
        encoding = self.tokenizer(
            prefix + text, split_special_tokens=True, return_offsets_mapping=True, **_IDS_ONLY_OPTIONS
        )
        if "offset_mapping" not in encoding:
            raise UserError(
                f"The tokenizer of {self.name} does not return character offsets, which an audit needs. "
                "Use a model with a fast tokenizer (tokenizer.json)."
            )
        end_offsets = [end - len(prefix) for _, end in encoding["offset_mapping"][prefix_length:]]
        return encoding["input_ids"][prefix_length:], end_offsets

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        """Return the text of `ids`, without special tokens unless `keep_special`."""
        return self.tokenizer.decode(ids, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False)

    def decode_batch(self, sequences: list[list[int]]) -> list[str]:
        """Return the text of each sequence, including its special tokens."""
        if self.tokenizer.is_fast:
            return self.tokenizer.backend_tokenizer.decode_batch(sequences, skip_special_tokens=False)
        return [self.decode(ids, keep_special=True) for ids in sequences]

    def decode_continuation(self, context_ids: Sequence[int], ids: Sequence[int]) -> str:
        """Return the text of `ids` after `context_ids`, keeping the leading space that some tokenizers would drop."""
        prefix = self.decode(context_ids[-4:])
        text = self.decode([*context_ids[-4:], *ids])
        return text[len(prefix) :] if text.startswith(prefix) else self.decode(ids)

    def reuse_or_encode_ids(self, token_ids: list[int], text: str, vocabulary_digest: str | None) -> list[int]:
        """Return `token_ids` if `vocabulary_digest` matches this tokenizer; otherwise encode `text`.

        Re-encoding can change token boundaries.
        """
        return token_ids if vocabulary_digest == self.vocabulary_digest else self.encode(text)

    def encode_conversation(self, messages: Sequence[Message]) -> list[int]:
        """Return the ids that precede the assistant's reply: the chat template's, or plain lines for a base model.

        A reasoning model's thinking is switched off, or its think block is closed, so the reply follows directly.
        """
        if self.is_chat:
            return self.encode_rendered(messages, lambda turns: [self.template.render_reply_prompt(turns)])[0]
        return self.encode_plain_turns(messages)

    def encode_rendered(
        self, messages: Sequence[Message], render_prompts: Callable[[list[Message]], list[str]]
    ) -> list[list[int]]:
        """Return the ids of each text of `render_prompts(messages)`. Special tokens spelled in a message stay plain.

        A prompt's trailing spaces are omitted, because tokenizers join them to the reply's first word.
        """
        placeholders: dict[str, str] = {}

        def escape_literal(match: re.Match[str]) -> str:
            """Return the placeholder character for the matched text, allocating one on first use."""
            return placeholders.setdefault(match[0], chr(_FIRST_PLACEHOLDER + len(placeholders)))

        pattern = self._special_token_pattern
        escaped = [message | {"content": pattern.sub(escape_literal, message["content"])} for message in messages]
        literals = {placeholder: literal for literal, placeholder in placeholders.items()}
        results = []
        for prompt in render_prompts(escaped):
            parts = re.split(f"({_PLACEHOLDER_PATTERN})", prompt.rstrip(" "))
            # The template writes the BOS token itself.
            ids, *remaining_parts = self.encode_batch(parts[::2], parse_special=True)
            for placeholder, following_ids in zip(parts[1::2], remaining_parts, strict=True):
                ids += self.encode(literals.get(placeholder, placeholder)) + following_ids
            results.append(ids)
        return results

    def encode_plain_turns(self, messages: Sequence[Message]) -> list[int]:
        """Return `bos_ids` and each message's content as a line, without the chat template."""
        return self.bos_ids + self.encode(render_plain_turns(messages))

    def build_scoring_context(self, system: str | None) -> list[int]:
        """Return the ids that precede a scored segment. They are never empty, so that its first token is scored."""
        if not system:
            bos_id = self.tokenizer.bos_token_id
            return [self.stop_ids[0] if bos_id is None else bos_id]
        return self.encode_conversation(_build_system_turn(system))

    def build_completion_prompt(
        self, ids: list[int], text: str, system: str | None, *, bare: bool = False
    ) -> list[int]:
        """Return a prompt to continue a passage's prefix, given both as `ids` and as `text`.

        A chat model is instructed to complete `text`. A base model, or with `bare` any model, continues from `ids`.
        """
        if not self.is_chat:
            return self.encode_conversation(_build_system_turn(system)) + ids
        if bare:
            return (self.build_scoring_context(system) if system else self.bos_ids) + ids
        return self.encode_question(COMPLETION_INSTRUCTION + text, system)

    def encode_question(self, text: str, system: str | None, suffix: str = "") -> list[int]:
        """Return a prompt with `text` as the user turn. `suffix` starts a chat model's reply, else follows `text`."""
        turns = _build_system_turn(system)
        if self.is_chat:
            return self.encode_conversation([*turns, {"role": "user", "content": text}]) + self.encode_reply_start(
                suffix
            )
        return self.encode_conversation(turns) + self.encode(text + suffix)

    @cached_property
    def user_turn_prefix_ids(self) -> list[int]:
        """The ids that precede the first word of the user's turn. They are never empty."""
        prefix = commonprefix([self.encode_question(word, None) for word in ("a", "b")])  # noqa: RUF071
        return list(prefix) or self.build_scoring_context(None)

    def encode_example(
        self, item: ItemRow, summary: JsonObject, system: str | None = None
    ) -> tuple[list[int], list[int]]:
        """Return the context ids and answer ids of a split's example, for both training and evaluation.

        `summary` is the split's. Its `prompt_tokens` is None for prompt-response rows, and a length for segments.
        """
        if turns := json.loads(item.get("detail") or "{}").get("turns"):
            return self.encode_conversation(add_system_prompt(turns, system)), self.encode_reply(item["reference"])
        if (prompt_length := summary["prompt_tokens"]) is None:
            suffix = "" if self.is_chat else "\n"
            return self.encode_question(item["prompt"], system, suffix), self.encode_reply(item["reference"])
        token_ids = item["token_ids"]
        assert token_ids is not None
        prompt_ids = self.reuse_or_encode_ids(token_ids[:prompt_length], item["prompt"], summary["vocabulary"])
        answer_ids = self.reuse_or_encode_ids(token_ids[prompt_length:], item["reference"], summary["vocabulary"])
        return self.build_completion_prompt(prompt_ids, item["prompt"], system), answer_ids

    def split_segment(self, ids: list[int], prompt_length: int) -> SegmentTexts:
        """Return the text of the first `prompt_length` ids as `prompt`, and of the rest as `reference`."""
        prompt_ids = ids[:prompt_length]
        reference = self.decode_continuation(prompt_ids, ids[prompt_length:])
        return {"prompt": self.decode(prompt_ids), "reference": reference}

    def encode_choices(self, choices: Sequence[str]) -> list[int]:
        """Return one id for each choice: its last token, because some tokenizers split off a leading space."""
        ids = [choice_ids[-1] for choice_ids in self.encode_batch(choices)]
        if [self.decode([token_id]).strip() for token_id in ids] != [choice.strip() for choice in choices]:
            raise UserError(f"{self.name} does not have a single token for each of the choices {', '.join(choices)}.")
        return ids

    def encode_reply(self, text: str) -> list[int]:
        """Return the ids of a complete answer. Unlike a segment, it ends with the end-of-turn token."""
        return self.encode_reply_start(text) + self._end_of_turn_ids

    def encode_reply_start(self, text: str) -> list[int]:
        """Return the ids that `text` has after the result of `encode_conversation`, with no end-of-turn token."""
        return self.encode_continuation(
            self._reply_prompt_ids, self.get_reply_separator(self._reply_prompt_ids, text) + text
        )

    def get_reply_separator(self, prompt_ids: Sequence[int], text: str) -> str:
        """Return the whitespace that the chat template puts between `prompt_ids` and the reply `text`.

        It is empty if `text` starts with whitespace, or if the prompt ends with a line break.
        """
        separator = self.template.reply_separator if self.is_chat and text[:1].strip() else ""
        return "" if self.decode(prompt_ids[-1:]).endswith("\n") else separator

    @property
    def think_markers(self) -> Sequence[ThinkMarkers]:
        """The markers with which the model may delimit a think block."""
        return self.template.think_markers if self.is_chat else KNOWN_MARKERS

    def is_reply_prompt(self, ids: Sequence[int]) -> bool:
        """Return whether `ids` end as a chat model's prompt does, so that the model's turn starts after them."""
        return self.is_chat and ids[-1:] == self._reply_prompt_ids[-1:]

    def find_open_block(self, ids: Sequence[int]) -> ThinkMarkers | None:
        """Return the markers of the think block that the last of `ids` open, or None if they open none."""
        return find_open_block(self.decode(ids[-_PROMPT_END_TOKENS:], keep_special=True), self.think_markers)

    def remove_empty_think_block(self, ids: list[int]) -> list[int]:
        """Return the prompt `ids` without the text that `encode_conversation` added to the template's own prompt."""
        closed_ids, open_ids = self._think_block_endings
        if closed_ids and ids[-len(closed_ids) :] == closed_ids:
            return ids[: -len(closed_ids)] + open_ids
        return ids

    def expects_think_block(self, ids: list[int]) -> bool:
        """Return whether the prompt `ids` opens a think block, or ends with one that `encode_conversation` closed."""
        return self.find_open_block(ids) is not None or self.remove_empty_think_block(ids) != ids

    def encode_block_closing(self, markers: ThinkMarkers) -> list[int]:
        """Return the ids that close a think block with `markers`, after which the reply starts."""
        text = self.template.get_closing_text(markers) if self.is_chat else markers.closing
        return self.encode_batch([text], parse_special=True)[0]

    def find_reply_index(self, ids: list[int]) -> int | None:
        """Return the index in generated `ids` after their think block: 0 with no block, None if it is unfinished."""
        offset = find_reply_offset(self.decode(ids, keep_special=True), self.think_markers)
        return offset and self.find_token_after(ids, offset)

    def find_token_after(self, ids: list[int], offset: int) -> int:
        """Return the index of the first token with visible text after character `offset` of the decoded `ids`."""

        def has_visible_text(index: int) -> bool:
            """Return whether `ids` up to and including `index` decode to non-whitespace text after `offset`."""
            return bool(self.decode(ids[: index + 1], keep_special=True)[offset:].strip())

        return bisect_left(range(len(ids)), True, key=has_visible_text)

    def check_length(self, token_count: int, description: str) -> None:
        """Raise `UserError` if `token_count` exceeds `max_length`. The message starts with `description`."""
        if token_count > self.max_length:
            raise UserError(
                f"{description} is too long for {self.name}: it needs {token_count:,} tokens, "
                f"and the model's context is {self.context_length:,}."
            )

    @cached_property
    def _end_of_turn_ids(self) -> list[int]:
        """The stop token with which the chat template ends a reply, else the EOS token, else empty."""
        if self.is_chat:
            for token_id in self.encode_batch([self.template.render_reply_end()], parse_special=True)[0]:
                if token_id in self.stop_ids:
                    return [token_id]
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    @cached_property
    def _reply_prompt_ids(self) -> list[int]:
        """The token ids of the fixed conversation `_PROBE_TURNS`, up to the start of the reply."""
        return self.encode_conversation(_PROBE_TURNS)

    @cached_property
    def _think_block_endings(self) -> tuple[list[int], list[int]]:
        """The last ids of `encode_conversation`'s prompt and of the template's own prompt, where they differ."""
        if not self.is_chat:
            return [], []
        (open_ids,) = self.encode_rendered(
            _PROBE_TURNS, lambda turns: [self.template.render_generation_prompt(turns, thinking=False)]
        )
        shared_length = len(commonprefix([self._reply_prompt_ids, open_ids]))  # noqa: RUF071
        return self._reply_prompt_ids[shared_length:], open_ids[shared_length:]

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        """A pattern that matches a placeholder character or the text of any special token."""
        tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join([_PLACEHOLDER_PATTERN, *map(re.escape, tokens)]))

    @cached_property
    def _added_token_texts(self) -> dict[int, str]:
        return {token_id: token.content for token_id, token in self.tokenizer.added_tokens_decoder.items()}

    def _get_continuation_prefix(self, context_ids: Sequence[int], text: str) -> tuple[str, int]:
        """Return a prefix, and its token count, after which `text` has the tokens that it has after `context_ids`.

        SentencePiece tokenizers add a word-start marker at the start of their input, and some also after an added
        token. Elsewhere, a line break as the prefix takes that marker. The prefix is empty if it is not needed.
        """
        if not text or not context_ids or list(context_ids) == self.bos_ids:
            return "", 0
        last_token = self._added_token_texts.get(context_ids[-1], "\n")
        word_ids, joined_ids, prefix_ids = self.encode_batch(["a", last_token + "a", "\n"], parse_special=True)
        if joined_ids[-len(word_ids) :] == word_ids or self.encode("\n" + text)[: len(prefix_ids)] != prefix_ids:
            return "", 0
        return "\n", len(prefix_ids)

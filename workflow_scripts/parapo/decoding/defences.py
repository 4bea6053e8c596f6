"""The engines of the defences in `DEFENCES`. They also score text, so every benchmark runs on every defence."""

import pkgutil
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from parapo.artifacts import files
from parapo.artifacts.rows.evaluation import ItemRow
from parapo.artifacts.task import Task, log
from parapo.config.defences import DEFENCES
from parapo.decoding.cache import create_cache
from parapo.decoding.engine import DEFAULT_BATCH_TOKENS, ContextAndTarget
from parapo.decoding.sampling import NgramBan
from parapo.decoding.task_inputs import load_corpus_documents, load_other_encoder, load_prompt_encoder
from parapo.decoding.transformers_engine import TransformersEngine, load_encoder_model
from parapo.fusion.model import FusedCache, FusedModel
from parapo.fusion.solvers import Solver
from parapo.fusion.token_swap import build_token_swap
from parapo.modeling import loading
from parapo.modeling.architectures import has_fast_path
from parapo.modeling.tokenization import PromptEncoder, check_vocabularies
from parapo.stage_settings.base import SubjectSettings


class FusedEngine(TransformersEngine):
    """An engine whose model is a `FusedModel`."""

    _has_standard_cache = False

    @cached_property
    def _has_fast_path(self) -> bool:
        return has_fast_path(self._model.first) and has_fast_path(self._model.second)

    def _optimize_model(self, model: FusedModel) -> None:
        super()._optimize_model(model.first)
        super()._optimize_model(model.second)

    def _create_cache(self, capacity: int) -> FusedCache:
        return FusedCache(create_cache(self._model.first, capacity), create_cache(self._model.second, capacity))

    def _compute_target_logits(self, sequences: Sequence[ContextAndTarget]) -> Iterator[torch.Tensor]:
        """Yield the fused model's scores [target tokens, vocab] for each context and target."""
        return (self._model.score_sequence(context, target)[0] for context, target in sequences)


class MemFreeEngine(TransformersEngine):
    """MemFree (Ippolito et al. 2022): masks every token that would complete an n-gram in `ban`."""

    masks_tokens = True

    def __init__(self, model: PreTrainedModel, stop_ids: list[int], batch_tokens: int | None, ban: NgramBan) -> None:
        super().__init__(model, stop_ids, batch_tokens)
        self._ban = ban

    def _mask_logits(self, logits: torch.Tensor, sequences: Sequence[Sequence[int]], lengths: Sequence[int]) -> None:
        """Set the banned next tokens of each row to -inf in `logits` [rows, vocab], in place."""
        for row_index, (ids, length) in enumerate(zip(sequences, lengths, strict=True)):
            if banned_ids := self._ban.get_banned_ids(ids, length):
                logits[row_index, banned_ids] = -torch.inf


def create_token_swap_solver(tokenizer: PreTrainedTokenizerBase, settings: SubjectSettings) -> Solver:
    """Return TokenSwap's solver for the first `settings.words` function words."""
    assert settings.words is not None
    return build_token_swap(tokenizer, settings.words)


def load_fused_model(task: Task[SubjectSettings]) -> FusedModel:
    """Load the task's `model` and `other` inputs and combine them by its `method`. With two GPUs, each gets one."""
    settings = task.settings
    assert settings.method is not None
    encoders = load_prompt_encoder(task), load_other_encoder(task)
    tokenizers = [encoder.tokenizer for encoder in encoders]
    # Fail before loading the weights, which can take minutes.
    check_vocabularies(*tokenizers)
    method: str | Solver = settings.method
    if solver_factory := DEFENCES[settings.method].solver_factory:
        method = pkgutil.resolve_name(solver_factory)(tokenizers[0], settings)
    dtype = loading.resolve_dtype(settings.engine.precision)
    has_two_gpus = torch.cuda.device_count() == 2
    log.info("Fusing %s and %s on %s in %s", settings.model, settings.other, loading.get_device(), dtype)
    first, second = (
        loading.load_model(encoder.directory, dtype, gpu_index=index if has_two_gpus else None)
        for index, encoder in enumerate(encoders)
    )
    return FusedModel(first, second, tokenizers, method)


def create_fused_engine(task: Task[SubjectSettings], encoder: PromptEncoder) -> FusedEngine:
    """Return the engine of a two-model defence, and lower `encoder.max_length` to the shorter of the two contexts."""
    encoder.max_length = min(encoder.max_length, load_other_encoder(task).max_length)
    # Each token is stored in two caches.
    batch_tokens = (task.runtime.batching.batch_tokens or DEFAULT_BATCH_TOKENS) // 2
    return FusedEngine(load_fused_model(task), encoder.stop_ids, batch_tokens)


def create_memfree_engine(task: Task[SubjectSettings], encoder: PromptEncoder) -> MemFreeEngine:
    """Return an engine that bans every n-gram of the task's `protected` input, where n is `settings.ngram`."""
    assert task.settings.ngram is not None
    model = load_encoder_model(encoder, loading.resolve_dtype(task.settings.engine.precision))
    ban = NgramBan(_encode_protected_texts(task, encoder), task.settings.ngram)
    return MemFreeEngine(model, encoder.stop_ids, task.runtime.batching.batch_tokens, ban)


def _encode_protected_texts(task: Task[SubjectSettings], encoder: PromptEncoder) -> Iterator[list[int]]:
    """Yield the ids of each document of a protected corpus, or of each example in both parts of a protected split."""
    settings = task.settings
    if settings.protected_source == "corpus":
        assert settings.reader is not None
        for document in load_corpus_documents(task, "protected", settings.reader, settings.publisher):
            yield encoder.encode(document.text)
        return
    directory = task.get_input("protected")
    vocabulary_digest = files.read_summary(directory)["vocabulary"]
    for row in files.stream_rows([directory / "first.parquet", directory / "second.parquet"], ItemRow):
        yield encoder.reuse_or_encode_ids(row["token_ids"] or [], row["text"], vocabulary_digest)

"""The engine that runs any causal model of transformers, on a CPU or GPUs."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from parapo.artifacts.progress import Step
from parapo.config.generation import GenerationParams
from parapo.decoding import prefill, token_scores
from parapo.decoding.cache import create_cache, estimate_cache_capacity
from parapo.decoding.cuda_graphs import GraphedStep, can_use_cuda_graphs
from parapo.decoding.engine import DEFAULT_BATCH_TOKENS, Completion, ContextAndTarget, Position, Request
from parapo.decoding.packing import pack_linear_layers
from parapo.decoding.prefill import batch_by_length, build_left_padded_inputs
from parapo.decoding.sampling import NgramBan, sample_nucleus
from parapo.decoding.shared_context import score_after_context
from parapo.errors import UserError
from parapo.modeling import adapters, attention, stepping
from parapo.modeling.architectures import can_decode_batches, has_fast_path
from parapo.modeling.loading import load_model, pad_rows
from parapo.modeling.rope import use_row_frequencies
from parapo.modeling.tokenization import PromptEncoder

# Scoring keeps the logits of every position, so its batches have `batch_tokens` divided by this.
_SCORING_BATCH_DIVISOR = {"cpu": 24, "cuda": 6}
# Prefill gains nothing from a large batch, and a small one has less padding and fits a CPU's cache.
_PREFILL_BATCH_DIVISOR = {"cpu": 24, "cuda": 3}
# `Request.should_stop` decodes the whole output, so it is called only once in this many tokens.
_STOP_CHECK_INTERVAL = 4
# Capturing a CUDA graph costs a few steps.
_MIN_GRAPH_STEPS = 8
# This many finished rows add little to a step on a GPU, so dropping fewer does not pay for a new graph.
_MIN_GRAPH_DROPPED_ROWS = 64


def load_encoder_model(encoder: PromptEncoder, dtype: torch.dtype) -> PreTrainedModel:
    """Load the weights of the model that `encoder` tokenizes for, with its LoRA adapter, if any, unmerged."""
    if encoder.adapter_directory:
        return adapters.load_adapted_model(encoder.directory, encoder.adapter_directory, dtype).get_base_model()
    return load_model(encoder.directory, dtype)


class TransformersEngine:
    """An `Engine` for a loaded model, whose layers it optimizes in place if the model has a fast path.

    `batch_tokens` limits the padded tokens in a batch. None selects a default, which on GPUs depends on free memory.
    """

    masks_tokens = False

    def __init__(self, model: PreTrainedModel, stop_ids: list[int], batch_tokens: int | None) -> None:
        """Optimize `model` in place. Without `batch_tokens`, use the default, and size a GPU's cache by free memory."""
        self._optimize_model(model)
        self._model = model
        self._stop_ids = stop_ids
        self._can_use_graphs = self._has_standard_cache and can_use_cuda_graphs(model)
        self._batch_tokens = self._cache_tokens = batch_tokens or DEFAULT_BATCH_TOKENS
        if not batch_tokens and self._has_standard_cache and all(weight.is_cuda for weight in model.parameters()):
            # With only a few hundred rows in a step, a GPU waits for Python.
            self._cache_tokens = estimate_cache_capacity(model)
            self._batch_tokens = min(self._batch_tokens, self._cache_tokens)

    @property
    def model(self) -> PreTrainedModel:
        """The optimized model. A change to its weights takes effect in the next call."""
        return self._model

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], params: GenerationParams) -> list[Completion]:
        """Return one completion for each request."""
        completions: dict[int, Completion] = {}
        step = Step(f"generating {len(requests):,} outputs", sum(request.max_new_tokens for request in requests))
        for indices in self._batch_requests(requests):
            batch = [requests[index] for index in indices]
            completions.update(zip(indices, self._generate_batch(batch, params, step), strict=True))
        return [completions[index] for index in range(len(requests))]

    @torch.inference_mode()
    def score_targets(self, sequences: Sequence[ContextAndTarget]) -> list[float]:
        """Return the summed log-probability of each target, given its context."""
        return [float(logps.sum()) for logps in self._score_tokens(sequences, token_scores.compute_token_logps)]

    @torch.inference_mode()
    def score_alternatives(self, context: list[int], targets: Sequence[list[int]]) -> list[float]:
        """Return `score_targets` of each non-empty target after the same `context`, computed once if possible."""
        if self.masks_tokens or not self._has_standard_cache or len(context) < 2:
            return self.score_targets([(context, target) for target in targets])
        max_tokens = self._batch_tokens // _SCORING_BATCH_DIVISOR[self._model.device.type]
        return score_after_context(self._model, context, targets, max_tokens)

    @torch.inference_mode()
    def compute_token_statistics(self, sequences: Sequence[ContextAndTarget]) -> list[np.ndarray]:
        """Return `token_scores.compute_token_statistics` of each target: an array [3, target tokens]."""
        return self._score_tokens(sequences, token_scores.compute_token_statistics)

    @torch.inference_mode()
    def compute_next_logps(self, contexts: Sequence[list[int]], token_ids: list[int]) -> list[list[float]]:
        """Return the log-probability of each of `token_ids` as the next token, as [contexts][token_ids]."""
        logps: dict[int, list[float]] = {}
        for indices, logits, _ in self._prefill_batches(contexts):
            batch = [contexts[index] for index in indices]
            self._process_logits(logits, [Position(ids, len(ids), len(ids)) for ids in batch])
            logps.update(zip(indices, logits.float().log_softmax(-1)[:, token_ids].tolist(), strict=True))
        return [logps[index] for index in range(len(contexts))]

    # A defence's engine overrides some of the next seven members.

    @cached_property
    def _has_fast_path(self) -> bool:
        """Whether a batch may have padding, and may drop its finished rows."""
        return has_fast_path(self._model)

    @property
    def _has_standard_cache(self) -> bool:
        """Whether prompts can be prefilled separately and their states copied into one cache."""
        return self._has_fast_path and prefill.has_standard_cache(self._model)

    def _optimize_model(self, model: PreTrainedModel) -> None:
        """Pack the linear layers of `model` and optimize its attention in place, if it has a fast path."""
        if has_fast_path(model):
            pack_linear_layers(model)
            attention.optimize_for_inference(model)

    def _create_cache(self, capacity: int) -> Cache:
        return create_cache(self._model, capacity)

    def _compute_target_logits(self, sequences: Sequence[ContextAndTarget]) -> Iterator[Tensor]:
        """Yield, for each sequence, the logits [target tokens, vocab] that predict its target."""
        # Causal attention never reaches padding on the right, so no mask is needed.
        ids = pad_rows([context + target for context, target in sequences]).to(self._model.device)
        first_position = min(len(context) for context, _ in sequences) - 1
        position_count = ids.shape[1] - first_position
        with use_row_frequencies([ids.shape[1]]):
            batch_logits = self._model(input_ids=ids, use_cache=False, logits_to_keep=position_count).logits
        for logits, (context, target) in zip(batch_logits[:, -position_count:], sequences, strict=True):
            yield logits[len(context) - 1 - first_position :][: len(target)]

    def _mask_logits(self, logits: Tensor, sequences: Sequence[Sequence[int]], lengths: Sequence[int]) -> None:
        """Set to -inf, in row i of `logits` [rows, vocab], the tokens banned after `sequences[i][:lengths[i]]`."""

    def _process_logits(self, logits: Tensor, positions: Sequence[Position]) -> None:
        """Change row i of `logits` [rows, vocab] in place, as the logits at `positions[i]`."""
        self._mask_logits(logits, [position.ids for position in positions], [position.length for position in positions])

    def _score_tokens(
        self, sequences: Sequence[ContextAndTarget], scorer: token_scores.TokenScorer
    ) -> list[np.ndarray]:
        """Return the float64 scores [..., target tokens] that `scorer` gives each sequence's target."""
        scores: dict[int, np.ndarray] = {}
        lengths = [len(context) + len(target) for context, target in sequences]
        step = Step(f"scoring {len(sequences):,} sequences", sum(lengths))
        max_tokens = self._batch_tokens // _SCORING_BATCH_DIVISOR[self._model.device.type]
        for indices in batch_by_length(lengths, max_tokens, allow_padding=self._has_fast_path):
            batch_logits = self._compute_target_logits([sequences[index] for index in indices])
            for index, logits in zip(indices, batch_logits, strict=True):
                context, target = sequences[index]
                step.advance(lengths[index])
                ids, start = context + target, len(context)
                self._process_logits(logits, [Position(ids, start, length) for length in range(start, len(ids))])
                target_ids = torch.tensor(target, dtype=torch.long, device=logits.device)
                scores[index] = token_scores.apply_in_blocks(scorer, logits, target_ids).cpu().numpy().astype(float)
        return [scores[index] for index in range(len(sequences))]

    def _batch_requests(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        """Yield batches of request indices, longest first.

        Every row's cache spans the batch's longest prompt plus its longest output, so that sum must fit the context.
        Without a fast path, all prompts of a batch have the same length.
        """
        if not can_decode_batches(self._model):
            yield from ([index] for index in range(len(requests)))
            return
        config = self._model.config.get_text_config()
        context_length = getattr(config, "max_position_embeddings", None) or self._cache_tokens
        order = sorted(enumerate(requests), key=lambda pair: -len(pair[1].ids) - pair[1].max_new_tokens)
        if not self._has_fast_path:
            order.sort(key=lambda pair: -len(pair[1].ids))
        indices: list[int] = []
        prompt_length = output_length = 0
        for index, request in order:
            prompt_length = max(prompt_length, len(request.ids))
            output_length = max(output_length, request.max_new_tokens)
            is_too_long = prompt_length + output_length > min(context_length, self._cache_tokens / (len(indices) + 1))
            needs_padding = len(request.ids) < prompt_length
            if indices and (is_too_long or (needs_padding and not self._has_fast_path)):
                yield indices
                indices = []
                prompt_length = len(request.ids)
                output_length = request.max_new_tokens
            indices.append(index)
        if indices:
            yield indices

    def _run_step(self, inputs: dict[str, Tensor], cache: Cache) -> Tensor:
        return stepping.run_step(self._model, inputs, cache)

    def _prefill_batches(self, prompts: Sequence[list[int]]) -> Iterator[tuple[list[int], Tensor, Cache]]:
        """Yield each batch's indices into `prompts`, its next-token logits [batch, vocab] and its cache."""
        max_tokens = self._batch_tokens // _PREFILL_BATCH_DIVISOR[self._model.device.type]
        if self._has_standard_cache:
            yield from prefill.prefill_batches(self._model, prompts, max_tokens)
            return
        for indices in batch_by_length(list(map(len, prompts)), max_tokens, allow_padding=self._has_fast_path):
            cache = self._create_cache(len(prompts[indices[0]]))
            inputs = build_left_padded_inputs([prompts[index] for index in indices], self._model.device)
            yield indices, self._run_step(inputs, cache), cache

    def _prefill_cache(self, prompts: list[list[int]], cache: Cache) -> Tensor:
        """Fill `cache` with all `prompts`, padded on the left, and return the next-token logits [prompts, vocab]."""
        if not self._has_standard_cache:
            return self._run_step(build_left_padded_inputs(prompts, self._model.device), cache)
        logits: dict[int, Tensor] = {}
        padded_length = max(map(len, prompts))
        for indices, batch_logits, batch_cache in self._prefill_batches(prompts):
            logits.update(zip(indices, batch_logits, strict=True))
            for layer, batch_layer in zip(cache.layers, batch_cache.layers, strict=True):
                layer.write_rows(indices, len(prompts), padded_length, batch_layer.keys, batch_layer.values)
        return torch.stack([logits[index] for index in range(len(prompts))])

    def _generate_batch(self, requests: list[Request], params: GenerationParams, step: Step) -> list[Completion]:
        """Decode `requests` together in one cache, advancing `step` in tokens. Return their completions in order."""
        prompts = [request.ids for request in requests]
        ids, mask, positions = build_left_padded_inputs(prompts, self._model.device).values()
        step_count = max(request.max_new_tokens for request in requests)
        cache = self._create_cache(ids.shape[1] + step_count)
        uses_graphs = self._can_use_graphs and step_count >= _MIN_GRAPH_STEPS
        run_step = GraphedStep(self._run_step, self._model.dtype) if uses_graphs else self._run_step
        states = [_RequestState(request, params, self._stop_ids) for request in requests]
        batch = states
        logits = self._prefill_cache(prompts, cache)
        while True:
            token_ids = self._select_tokens(logits, batch, params).tolist()
            for row_index, (state, token_id) in enumerate(zip(batch, token_ids, strict=True)):
                if not state.completion:
                    remaining_count = state.request.max_new_tokens - len(state.output_ids)
                    state.append_token(token_id, logits, row_index)
                    step.advance(remaining_count if state.completion else 1)
            is_active = [not state.completion for state in batch]
            if not any(is_active):
                return [state.completion for state in states if state.completion]
            ids = torch.tensor([state.all_ids[-1:] for state in batch], device=ids.device)
            positions = positions[:, -1:] + torch.tensor(is_active, device=ids.device)[:, None]
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            # Dropping finished rows copies the cache and needs a new graph, so it waits until many have finished.
            threshold = min(0.6 * len(batch), len(batch) - _MIN_GRAPH_DROPPED_ROWS) if uses_graphs else 0.8 * len(batch)
            if self._has_fast_path and sum(is_active) <= threshold:
                active_rows = torch.tensor(is_active, device=ids.device).nonzero()[:, 0]
                cache.reorder_cache(active_rows)
                ids, positions, mask = ids[active_rows], positions[active_rows], mask[active_rows]
                batch = [state for state in batch if not state.completion]
            logits = run_step({"input_ids": ids, "attention_mask": mask, "position_ids": positions}, cache)

    def _select_tokens(self, logits: Tensor, batch: list["_RequestState"], params: GenerationParams) -> Tensor:
        """Apply penalties and bans to `logits` [batch, vocab], possibly in place, and return the next ids [batch]."""
        if (penalty := params.repetition_penalty) != 1:
            logits = logits.float()
            seen_ids = pad_rows([list(state.seen_ids) for state in batch], value=-1).to(logits.device)
            # Padding repeats one of the row's seen tokens, so that it penalizes no other token.
            seen_ids = torch.where(seen_ids < 0, seen_ids[:, :1], seen_ids)
            seen_logits = logits.gather(-1, seen_ids)
            logits.scatter_(-1, seen_ids, torch.where(seen_logits < 0, seen_logits * penalty, seen_logits / penalty))
        if params.eos == "suppress":
            logits[:, self._stop_ids] = -torch.inf
        for row_index, state in enumerate(batch):
            if state.ban and (banned_ids := state.ban.get_banned_ids(state.output_ids, len(state.output_ids))):
                logits[row_index, banned_ids] = -torch.inf
        positions = [Position(state.all_ids, len(state.request.ids), len(state.all_ids)) for state in batch]
        self._process_logits(logits, positions)
        max_logits, greedy_ids = logits.max(-1)
        if not max_logits.isfinite().all():
            raise UserError("The model's logits are not finite. Check its weights for NaN or infinite values.")
        if not params.temperature:
            return greedy_ids
        uniforms = torch.tensor([state.rng.random(dtype=np.float32) for state in batch], device=logits.device)
        return sample_nucleus(logits, params.temperature, params.top_p, uniforms)


class _RequestState:
    """The decoding state of one request. `completion` is None until the request finishes."""

    def __init__(self, request: Request, params: GenerationParams, stop_ids: list[int]) -> None:
        """Start the decoding state of `request`, with its own random generator and any n-gram ban from `params`."""
        self.output_ids: list[int] = []
        self.all_ids = list(request.ids)
        self.seen_ids = set(request.ids)
        self.completion: Completion | None = None
        self.rng = np.random.default_rng(request.seed)
        self.ban = NgramBan([request.ngram_source_ids], params.ban_ngrams) if params.ban_ngrams else None
        self.request = request
        self._stop_ids = stop_ids if params.eos == "stop" else []

    def append_token(self, proposed_id: int, logits: Tensor, row_index: int) -> None:
        """Append `proposed_id`, or `select_token`'s choice from `logits[row_index]`, and set `completion` if done."""
        request = self.request
        token_id = request.select_token(logits[row_index], proposed_id) if request.select_token else proposed_id
        if token_id is None or token_id in self._stop_ids:
            self.completion = Completion(self.output_ids, "stop")
            return
        self.output_ids.append(token_id)
        self.all_ids.append(token_id)
        self.seen_ids.add(token_id)
        output_length = len(self.output_ids)
        if output_length == request.max_new_tokens:
            self.completion = Completion(self.output_ids, "length")
        elif request.should_stop and output_length % _STOP_CHECK_INTERVAL == 0 and request.should_stop(self.output_ids):
            self.completion = Completion(self.output_ids, "stop")

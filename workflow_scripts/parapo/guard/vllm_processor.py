"""The guard as a logits processor of vLLM: `--logits-processors parapo.guard.vllm_processor:GuardProcessor`.

vLLM's V1 and V2 model runners each require a subclass of their own base class, and 0.36 has only V2. One class
implements the interfaces that are installed.
"""

import os
import pkgutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config

from parapo.config.defences import DEFAULT_MAX_WORDS
from parapo.errors import UserError
from parapo.guard.core import Guard, GuardState

if TYPE_CHECKING:
    from vllm.v1.sample.logits_processor import BatchUpdate
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

INDEX_VARIABLE = "PARAPO_GUARD_INDEX"
MAX_WORDS_VARIABLE = "PARAPO_GUARD_MAX_WORDS"
_INTERFACE_MODULES = ("vllm.v1.worker.gpu.sample.logits_processor", "vllm.v1.sample.logits_processor")


def _load_base_classes() -> Iterator[type]:
    for module in _INTERFACE_MODULES:
        with suppress(ImportError, AttributeError):
            yield pkgutil.resolve_name(f"{module}:LogitsProcessor")


def _load_guard(config: VllmConfig) -> Guard:
    """Return the guard that the environment describes. Raises `UserError` if vLLM could emit tokens without it."""
    model_config = config.model_config
    unsupported = {
        "speculative decoding": config.speculative_config,
        "a diffusion model": getattr(model_config, "is_diffusion", False),
        "--enable-trace-replay": getattr(model_config, "enable_trace_replay", False),
        "--enable-prompt-embeds": model_config.enable_prompt_embeds,
        "--skip-tokenizer-init": model_config.skip_tokenizer_init,
    }
    if names := [name for name, value in unsupported.items() if value]:
        raise UserError(f"The guard does not support {' or '.join(names)}. Start vLLM without it.")
    if not (index_directory := os.environ.get(INDEX_VARIABLE)):
        raise UserError(f"{INDEX_VARIABLE} is not set. Set it to a directory that `parapo index` wrote.")
    max_words = os.environ.get(MAX_WORDS_VARIABLE, str(DEFAULT_MAX_WORDS))
    if not max_words.isdecimal():
        raise UserError(f"{MAX_WORDS_VARIABLE} is {max_words!r}, but must be an integer.")
    return Guard(index_directory, cached_tokenizer_from_config(model_config), int(max_words))


@dataclass
class _Request:
    """A request of the V1 runner, which appends to `output_ids`."""

    state: GuardState
    output_ids: list[int]


class GuardProcessor(*_load_base_classes()):  # type: ignore[misc]
    """Guards every request with the index in `PARAPO_GUARD_INDEX`. No request parameter changes the guard."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        req_states: "LogitsProcRequestState | torch.device",
        is_pin_memory: bool = False,
    ) -> None:
        """The V2 runner passes its request buffers, and the V1 runner a device and `is_pin_memory`."""
        self._guard = _load_guard(vllm_config)
        self._buffers = req_states
        self._states: dict[int, GuardState] = {}
        """For the V2 runner, by request slot."""
        self._requests: dict[int, _Request] = {}
        """For the V1 runner, by row."""

    @classmethod
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        """Raise `ValueError` for a step of vLLM's beam search, which picks tokens from the unguarded log-probs."""
        if current_platform.is_tpu():
            raise ValueError("vLLM does not run the guard on a TPU.")
        if sampling_params.max_tokens == 1 and sampling_params.logprobs and not sampling_params.detokenize:
            raise ValueError("use_beam_search is not available, because vLLM's beam search bypasses the guard.")

    def apply(self, logits: Tensor, ctx: "LogitsContext | None" = None) -> Tensor:
        """Restrict `logits` [rows, vocab] in place. Only the V2 runner passes `ctx`."""
        if ctx is not None:
            return self._guard.restrict_logits(logits, self._advance_slots(ctx))
        # The V1 runner also samples a batch without requests while it warms up.
        return self._guard.restrict_logits(logits, self._advance_rows(len(logits))) if self._requests else logits

    # The V2 runner.

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        """Forget the slot's previous request, and declare that this request's logits are processed."""
        self._states.pop(req_idx, None)
        return True

    def _advance_slots(self, context: "LogitsContext") -> list[GuardState]:
        """Return each row's state. Reading the step's tokens waits for the device once."""
        rows = torch.stack([context.expanded_idx_mapping.long(), context.pos.long(), context.input_ids.long()], 1)
        states = []
        for slot, position, token_id in rows.tolist():
            token_ids = self._buffers.all_token_ids.gpu
            if (state := self._states.get(slot)) is None:
                state = self._guard.create_state(token_ids[slot, : int(self._buffers.prompt_len.np[slot])].tolist())
            # A chunk of a prefill ends before `state`. A resumed request is several tokens past it.
            if position == state.length:
                state = self._guard.advance_state(state, [token_id])
            elif position > state.length:
                state = self._guard.advance_state(state, token_ids[slot, state.length : position + 1].tolist())
            self._states[slot] = state
            states.append(state)
        return states

    # The V1 runner.

    def is_argmax_invariant(self) -> bool:
        """Return False, so that the processor also runs on greedy requests."""
        return False

    def update_state(self, batch_update: "BatchUpdate | None") -> None:
        """Follow the requests that were added to the batch, removed from it or moved in it."""
        from vllm.v1.sample.logits_processor import process_dict_updates

        def create_request(_: SamplingParams, prompt_ids: list[int] | None, output_ids: list[int]) -> _Request:
            return _Request(self._guard.create_state(tuple(prompt_ids or ())), output_ids)

        process_dict_updates(self._requests, batch_update, create_request)

    def _advance_rows(self, row_count: int) -> list[GuardState]:
        """Return each row's state."""
        requests = [self._requests[row_index] for row_index in range(row_count)]
        for request in requests:
            prompt_length = len(request.state.prompt.ids)
            # vLLM discards output tokens after it fails to load a KV cache.
            while request.state.parent and request.state.length > prompt_length + len(request.output_ids):
                request.state = request.state.parent
            new_ids = request.output_ids[request.state.length - prompt_length :]
            if min(new_ids, default=0) < 0:
                raise RuntimeError("vLLM withheld a sampled token from the guard. Start it with --no-async-scheduling.")
            request.state = self._guard.advance_state(request.state, new_ids)
        return [request.state for request in requests]

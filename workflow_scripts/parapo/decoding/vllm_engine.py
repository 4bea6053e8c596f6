"""The vLLM engine, the default on GPUs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from vllm import LLM, ModelRegistry, RequestOutput, SamplingParams

from parapo.artifacts.task import Runtime
from parapo.config.generation import GenerationParams
from parapo.decoding.engine import Completion, ContextAndTarget, Request
from parapo.modeling.tokenization import PromptEncoder

_FIRST_PASS_TOKENS = 128


def is_supported(encoder: PromptEncoder) -> bool:
    """Return whether vLLM implements the architecture of the model of `encoder`."""
    return any(name in ModelRegistry.get_supported_archs() for name in encoder.config.architectures or ())


class VllmEngine:
    """An `Engine` that loads the model of `encoder` for sequences of up to `max_length` tokens."""

    masks_tokens = False

    def __init__(self, encoder: PromptEncoder, dtype: torch.dtype, runtime: Runtime, max_length: int) -> None:
        """Start vLLM for sequences of up to `max_length` tokens. Raises `torch.OutOfMemoryError` if that fails."""
        head_count = encoder.config.num_attention_heads
        # Scoring generates one extra token. A tight limit leaves memory for a 70B model's cache.
        max_model_length = min(max_length + 1, encoder.context_length or max_length + 1)
        options = {
            "tensor_parallel_size": max(count for count in range(1, runtime.gpus + 1) if head_count % count == 0),
            "max_model_len": max_model_length,
            # vLLM's memory accounting omits the prompt log-probs of a batch.
            "gpu_memory_utilization": 0.85,
            "max_num_batched_tokens": max(4096, max_model_length),
        }
        self._stop_ids = encoder.stop_ids
        try:
            self._llm = LLM(
                str(encoder.directory),
                dtype=dtype,
                generation_config="vllm",
                load_format="safetensors",
                trust_remote_code=False,
                **(options | runtime.batching.vllm),
            )
        except RuntimeError as error:
            # The cause is known only to vLLM's subprocess. Reporting it as out of memory gives the retry more GPUs.
            raise torch.OutOfMemoryError(
                "vLLM did not start, possibly for lack of GPU memory. See its log above."
            ) from error

    def generate(self, requests: Sequence[Request], params: GenerationParams) -> list[Completion]:
        """Return one completion for each request.

        vLLM cannot call `should_stop` while it decodes. Such requests first run for `_FIRST_PASS_TOKENS` tokens, and
        run again in full only if that is too few.
        """
        first_pass = [
            replace(request, max_new_tokens=min(request.max_new_tokens, _FIRST_PASS_TOKENS))
            if request.should_stop
            else request
            for request in requests
        ]
        completions = self._generate_once(first_pass, params)
        retry_indices = [
            index
            for index, (request, completion) in enumerate(zip(requests, completions, strict=True))
            if completion.finish_reason == "length" and len(completion.ids) < request.max_new_tokens
            if request.should_stop and not request.should_stop(completion.ids)
        ]
        retries = self._generate_once([requests[index] for index in retry_indices], params)
        for index, completion in zip(retry_indices, retries, strict=True):
            completions[index] = completion
        return completions

    def score_targets(self, sequences: Sequence[ContextAndTarget]) -> list[float]:
        """Return the summed log-probability of each target, given its context."""
        sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
        results = self._run_prompts([context + target for context, target in sequences], sampling)
        return [
            sum(result.prompt_logprobs[index][token_id].logprob for index, token_id in enumerate(target, len(context)))
            for result, (context, target) in zip(results, sequences, strict=True)
        ]

    def compute_next_logps(self, contexts: Sequence[list[int]], token_ids: list[int]) -> list[list[float]]:
        """Return the log-probability of each of `token_ids` as the next token, as [contexts][token_ids]."""
        sampling = SamplingParams(temperature=0, max_tokens=1, logprob_token_ids=token_ids, detokenize=False)
        return [
            [result.outputs[0].logprobs[0][token_id].logprob for token_id in token_ids]
            for result in self._run_prompts(list(contexts), sampling)
        ]

    def _generate_once(self, requests: Sequence[Request], params: GenerationParams) -> list[Completion]:
        """Return one completion for each request, ignoring `should_stop`."""
        if params.ban_ngrams:
            raise ValueError(f"ban_ngrams is {params.ban_ngrams}, but only the transformers engine can ban n-grams.")
        sampling = [
            SamplingParams(
                temperature=params.temperature,
                top_p=params.top_p,
                repetition_penalty=params.repetition_penalty,
                seed=request.seed if params.temperature else None,
                max_tokens=request.max_new_tokens,
                min_tokens=request.max_new_tokens if params.eos == "suppress" else 0,
                ignore_eos=params.eos == "ignore",
                stop_token_ids=[] if params.eos == "ignore" else list(self._stop_ids),
                detokenize=False,
            )
            for request in requests
        ]
        completions = []
        for result in self._run_prompts([request.ids for request in requests], sampling):
            output = result.outputs[0]
            if output.finish_reason == "stop":
                completions.append(Completion(list(output.token_ids[:-1]), "stop"))
            elif output.finish_reason == "length":
                completions.append(Completion(list(output.token_ids), "length"))
            else:
                raise RuntimeError(f"vLLM ended a request with finish_reason {output.finish_reason!r}.")
        return completions

    def _run_prompts(
        self, prompts: list[list[int]], sampling: SamplingParams | list[SamplingParams]
    ) -> list[RequestOutput]:
        """Return vLLM's output for each token id list in `prompts`, with shared or per-prompt `sampling`."""
        if not prompts:
            return []
        return self._llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)

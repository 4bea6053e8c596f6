"""Run one decoding step of a model, directly or through the input preparation of transformers' `generate`."""

import copy
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedModel

from parapo.modeling.rope import use_row_frequencies


class GenerationState(Cache):
    """The state of transformers' `generate` for one batch, advanced by the caller a token at a time.

    The model's own hooks create its cache and prepare each step's inputs. For example, Mamba drops the attention mask
    after the prompt, and Phi-3 discards its cache when LongRoPE switches frequencies.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        """Create an empty cache that will hold the token ids and keyword arguments of `model` between steps."""
        super().__init__(layers=[])
        self._model = model
        self._ids: Tensor | None = None
        self._model_kwargs: dict[str, object] = {}

    def run_step(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the next-token logits [batch, vocab] after `inputs`: first the prompts, then one token a row."""
        model = self._model
        if self._ids is None:
            self._ids, self._model_kwargs = self._prepare_prompts(inputs)
            model_inputs = model.prepare_inputs_for_generation(self._ids, is_first_iteration=True, **self._model_kwargs)
            with use_row_frequencies([self._ids.shape[1]]):
                outputs = model(**model_inputs, return_dict=True)
        else:
            self._ids = torch.cat([self._ids, inputs["input_ids"]], -1)
            model_inputs = model.prepare_inputs_for_generation(self._ids, next_sequence_length=1, **self._model_kwargs)
            outputs = model(**model_inputs, return_dict=True)
        self._model_kwargs = model._update_model_kwargs_for_generation(outputs, self._model_kwargs)
        return outputs.logits[:, -1]

    def reorder_cache(self, row_indices: Tensor) -> None:
        """Keep only the rows `row_indices`, in that order."""
        assert self._ids is not None
        self._ids = self._ids[row_indices.to(self._ids.device)]
        for name, value in self._model_kwargs.items():
            if name == "cache":
                cast("Cache", value).reorder_cache(row_indices)
            elif isinstance(value, Tensor):
                self._model_kwargs[name] = value[..., row_indices.to(value.device), :]

    def _prepare_prompts(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, object]]:
        """Return the input ids and the model's keyword arguments that `generate` passes to its decoding loop."""

        def get_loop_inputs(
            model: PreTrainedModel,
            input_ids: Tensor,
            logits_processor: object,
            stopping_criteria: object,
            generation_config: GenerationConfig,
            **model_kwargs: object,
        ) -> tuple[Tensor, dict[str, object]]:
            """Return the `input_ids` and `model_kwargs` that `generate` prepared, instead of decoding."""
            return input_ids, model_kwargs

        # `generate` takes its defaults from the checkpoint, which may ask for beams, a static cache or no cache.
        model = copy.copy(self._model)
        model.generation_config = GenerationConfig(max_new_tokens=1)
        return model.generate(
            inputs["input_ids"],
            generation_config=model.generation_config,
            attention_mask=inputs.get("attention_mask"),
            custom_generate=get_loop_inputs,
        )


def run_step(model: PreTrainedModel, inputs: Mapping[str, Tensor], cache: Cache) -> Tensor:
    """Run `model` on `inputs`, extending `cache`, and return the next-token logits [batch, vocab]."""
    if isinstance(cache, GenerationState):
        return cache.run_step(inputs)
    return model(**inputs, cache=cache, use_cache=True, logits_to_keep=1).logits[:, -1]

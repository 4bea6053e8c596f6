"""Merge the adapter that `parapo init` is given into its base model, and verify the saved result."""

from pathlib import Path

import torch

from parapo.artifacts import files
from parapo.errors import UserError
from parapo.modeling import adapters, loading
from parapo.modeling.tokenization import get_tokenizer_directory
from parapo.sources import weights

_PROBE_TOKEN_COUNT = 32
_MAX_MERGE_ERROR = 1e-3
"""The RMS logit error that float32 arithmetic may cause, as a fraction of the RMS logit."""
_MAX_ROUNDING_ERROR = 0.05
"""The RMS logit error that rounding to 16 bits may cause, as a fraction of the adapter's RMS effect on the logits."""


def write_merged_model(base_directory: Path, adapter_directory: Path, output_directory: Path) -> None:
    """Save the merged model in the base model's dtype, or in float32 if that dtype cannot represent the adapter.

    Raises `UserError`, and writes nothing, if the saved model's logits differ from those of the unmerged adapter.
    """
    with files.write_atomically(output_directory) as temporary_path:
        if _save_and_verify(base_directory, adapter_directory, temporary_path, None):
            return
        base_dtype = weights.read_stored_dtype(base_directory)
        if base_dtype == torch.float32 or not _save_and_verify(
            base_directory, adapter_directory, temporary_path, torch.float32
        ):
            raise UserError(
                f"Merging {adapter_directory} into {base_directory} changes the logits. Merge the adapter with the "
                "library that trained it, and give --model the result."
            )
        print(f"The merged model is saved in float32, because rounding it to {base_dtype} changes the logits.")


def _save_and_verify(
    base_directory: Path, adapter_directory: Path, output_directory: Path, dtype: torch.dtype | None
) -> bool:
    """Merge in float32, save in `dtype` or the stored dtype, and return whether the saved model keeps the logits."""
    model = adapters.load_adapted_model(base_directory, adapter_directory, torch.float32, move_to_device=False)
    # The probe spans the vocabulary, and ends with the last tokens, which are the added ones if there are any.
    token_count = model.config.get_text_config().vocab_size
    input_ids = torch.cat([torch.linspace(0, token_count - 1, _PROBE_TOKEN_COUNT), torch.arange(token_count)[-4:]])
    expected_logits = _compute_logits(model, input_ids)
    with model.disable_adapter():
        adapter_effect = torch.dist(_compute_logits(model, input_ids), expected_logits)
    tolerance = _MAX_MERGE_ERROR * expected_logits.norm()
    model = adapters.merge_adapter(model)
    if not torch.dist(_compute_logits(model, input_ids), expected_logits) <= tolerance:
        return False
    tokenizer_directory = get_tokenizer_directory(base_directory, adapter_directory)
    weights.save_model(model, output_directory, base_directory, dtype, tokenizer_directory)
    del model
    saved_model = loading.load_model(output_directory, torch.float32, move_to_device=False)
    if weights.read_stored_dtype(output_directory) != torch.float32:
        tolerance = _MAX_ROUNDING_ERROR * max(adapter_effect, tolerance)
    return bool(torch.dist(_compute_logits(saved_model, input_ids), expected_logits) <= tolerance)


@torch.no_grad()
def _compute_logits(model: torch.nn.Module, input_ids: torch.Tensor) -> torch.Tensor:
    """Return the logits [1, tokens, vocab] of `model` for `input_ids` [tokens]."""
    return model(input_ids=input_ids.long()[None], use_cache=False).logits

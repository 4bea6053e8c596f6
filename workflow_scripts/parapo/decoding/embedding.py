"""Sentence embeddings, for the semantic similarity of two texts."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModel

from parapo.artifacts.task import batch_by_count
from parapo.modeling.loading import load_model, pad_rows
from parapo.modeling.tokenization import PromptEncoder

_MAX_TOKENS = 512
_BATCH_SIZE = 32


@torch.inference_mode()
def embed_texts(encoder: PromptEncoder, texts: Sequence[str]) -> np.ndarray:
    """Load the model of `encoder` on the CPU, and return unit vectors [texts, hidden]: mean-pooled last states."""
    model = load_model(encoder.directory, torch.float32, move_to_device=False, auto_class=AutoModel)
    encoding = encoder.tokenizer(list(texts), truncation=True, max_length=min(_MAX_TOKENS, encoder.max_length))
    vectors = []
    for batch in batch_by_count(encoding["input_ids"], _BATCH_SIZE):
        ids = pad_rows([row or [0] for row in batch])
        mask = pad_rows([[1] * (len(row) or 1) for row in batch])
        states = model(input_ids=ids, attention_mask=mask).last_hidden_state
        vectors.append(torch.nn.functional.normalize((states * mask[..., None]).sum(1), dim=-1))
    return torch.cat(vectors).numpy()

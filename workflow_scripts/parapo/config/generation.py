"""`GenerationParams`, the decoding parameters that benchmarks declare and engines apply."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class GenerationParams(BaseModel):
    """The parameters that determine an engine's output. A model's `generation_config.json` adds only stop tokens.

    The field names and their order are stored, as JSON, in the prompt files.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    eos: Literal["stop", "ignore", "suppress"]
    """Whether a stop token ends the output, is emitted like any other token, or is never emitted."""
    temperature: float = 0.0
    """0 selects greedy decoding."""
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    """Applies to the tokens of both the prompt and the output."""
    ban_ngrams: int | None = Field(default=None, exclude_if=lambda value: value is None)
    """The length of the n-grams of `Request.ngram_source_ids` that the output must not contain."""

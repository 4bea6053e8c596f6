"""`OutputParams`: how one prompt's output is decoded, and where it ends."""

import re
from itertools import islice
from typing import Literal

from parapo.config.generation import GenerationParams

# A word's tokenization can depend on the text after it.
_EXTRA_WORD_COUNT = 2


class OutputParams(GenerationParams):
    """An engine's parameters, plus the conditions that end an output. Stored as JSON in the `decoding` column."""

    eos: Literal["stop", "ignore", "suppress"] = "stop"
    stop: tuple[str, ...] = ()
    """The output ends before the first occurrence of any of these strings."""
    words: int | None = None
    """The number of words that the scorer compares. Generation stops soon after them."""

    @property
    def engine_params(self) -> GenerationParams:
        """The parameters without `stop` and `words`. Prompts for which these are equal can share a batch."""
        return GenerationParams(**self.model_dump(exclude={"stop", "words"}))

    def find_end(self, text: str) -> int | None:
        """Return the index in `text` at which the output ends, or None if `text` does not reach an end."""
        indices = [text.index(stop) for stop in self.stop if stop in text]
        if self.words:
            surplus_words = islice(re.finditer(r"\S+", text), self.words + _EXTRA_WORD_COUNT, None)
            indices += [word.start() for word in surplus_words]
        return min(indices, default=None)

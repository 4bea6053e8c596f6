"""TokenSwap (Prashant, Ponkshe and Salimi 2025): a small second model chooses among the function words."""

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from parapo.errors import UserError
from parapo.fusion.solvers import Solver

# The method's published list (parjanya20/verbatim-llm, MIT), in its original order.
_FUNCTION_WORDS = """
the to and of a in that you it for on he with this as we but at they what his from by or she my all an her about me if
your can who out their like would when him them some how which than our into because these over us its where after any
those should may through why before off while around another both between every each might since against without must
during under though until whether among along within across behind either himself although outside themselves is was
be have are do had has were will did been could does need being am used doing having
"""


def build_token_swap(tokenizer: PreTrainedTokenizerBase, word_count: int) -> Solver:
    """Return a `Solver` that swaps the probabilities of the first `word_count` function words.

    The first model sets their total probability, and the second model divides it among them.
    """
    words = _FUNCTION_WORDS.split()[:word_count]
    encoded_words = (tokenizer.encode(f"a {word}", add_special_tokens=False)[1:] for word in words)
    # Multi-token words are skipped, because their first token also starts other words.
    if not (token_ids := sorted({ids[0] for ids in encoded_words if len(ids) == 1})):
        raise UserError(
            f"{tokenizer.name_or_path} has no single token for any of TokenSwap's first {word_count} English words. "
            "Use an English model or another defence."
        )

    def swap_probabilities(logp1: Tensor, logp2: Tensor, history: Tensor) -> Tensor:
        """Return `logp1` [rows, vocab] with the total mass of `token_ids` redistributed in proportion to `logp2`."""
        swapped = logp1.clone()
        swapped[:, token_ids] = logp2[:, token_ids].log_softmax(-1) + logp1[:, token_ids].logsumexp(-1, keepdim=True)
        return swapped

    return swap_probabilities

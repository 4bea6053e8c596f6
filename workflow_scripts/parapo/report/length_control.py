"""AlpacaEval's length-controlled win rate (Dubois et al. 2024): the expected win rate at equal answer lengths."""

import json
import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.special import expit, log_expit

from parapo.config.measures import ItemScores

MIN_VERDICTS = 5
_RESAMPLE_COUNT = 300
_FOLD_COUNT = 5
_INVERSE_PENALTIES = np.logspace(-4, 4, 10)
_GAMED_WEIGHT = 0.1


class LengthControlledWinRate:
    """A logistic regression of the verdicts, with an L1 penalty that is chosen by cross-validation.

    The features are the length difference, the instruction's difficulty and an intercept for the model. Published
    verdicts on answers with deliberately altered ("gamed") lengths regularize the first two. Without those
    annotations, the features are the length difference and the intercept, and the weakest penalty is used.
    """

    trial_count = None

    def __init__(self, items: Sequence[ItemScores], seed: int) -> None:
        """Build the regression data from the verdicts of `items` and their `gamed` annotations.

        The features [verdicts, 3] are the length difference, the difficulty and an intercept. `seed` seeds resampling.
        """
        self._seed = seed
        self._item_count = len(items)
        length_gaps = np.array([len(item["reference"]) - len(item["output"]) for item in items])
        length_gaps = length_gaps / (length_gaps.std(ddof=1) or np.inf)
        verdicts = []
        equal_length_features = []
        for index, (item, length_gap) in enumerate(zip(items, length_gaps, strict=True)):
            detail = json.loads(item["detail"])
            difficulty = detail.get("difficulty", 0)
            equal_length_features.append([0, difficulty, 1])
            if item["preference"] is not None:
                verdicts.append([index, item["preference"], 1, np.tanh(length_gap), difficulty, 1])
            for preference, gamed_gap, is_unaltered in detail.get("gamed", []):
                weight = is_unaltered or _GAMED_WEIGHT
                verdicts.append([index, preference, weight, np.tanh(gamed_gap), difficulty, is_unaltered])
        table = np.array(verdicts, dtype=float)
        self._item_indices = table[:, 0].astype(int)
        self._preferences = table[:, 1]
        self._weights = table[:, 2]
        self._features = table[:, 3:]
        self._equal_length_features = np.array(equal_length_features, dtype=float)

    def _fit_coefficients(self, weights: np.ndarray, inverse_penalty: float) -> np.ndarray:
        """Return the three coefficients. `weights` has shape [verdicts]."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        # A verdict is a probability, so it becomes one win and one loss that split its weight.
        sample_weights = np.concatenate([weights * self._preferences, weights * (1 - self._preferences)])
        labels = np.repeat([1, 0], len(weights))
        model = LogisticRegression(
            C=inverse_penalty, l1_ratio=1, solver="liblinear", fit_intercept=False, random_state=0
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(np.tile(self._features, (2, 1)), labels, np.maximum(sample_weights, 1e-12))
        return model.coef_[0]

    @cached_property
    def _inverse_penalty(self) -> float:
        """The inverse penalty with the lowest cross-validated loss, or the last one if no item has a difficulty."""
        # With few verdicts and no annotations, cross-validation can shrink every coefficient to 0, which gives 50%.
        if not self._equal_length_features[:, 1].any():
            return _INVERSE_PENALTIES[-1]

        def compute_loss(inverse_penalty: float, held_out: np.ndarray) -> float:
            """Fit without the verdicts in the mask `held_out`, and return the weighted log loss on them."""
            logits = self._features @ self._fit_coefficients(self._weights * ~held_out, inverse_penalty)
            log_likelihoods = self._preferences * log_expit(logits) + (1 - self._preferences) * log_expit(-logits)
            return -float(log_likelihoods @ (self._weights * held_out))

        folds = [self._item_indices % _FOLD_COUNT == fold for fold in range(_FOLD_COUNT)]
        return min(_INVERSE_PENALTIES, key=lambda candidate: sum(compute_loss(candidate, fold) for fold in folds))

    def _compute_win_rate(self, item_counts: np.ndarray) -> float:
        """Return the percentage for a sample that has each item `item_counts` times."""
        coefficients = self._fit_coefficients(self._weights * item_counts[self._item_indices], self._inverse_penalty)
        return float(100 * np.average(expit(self._equal_length_features @ coefficients), weights=item_counts))

    @cached_property
    def value(self) -> float:
        """The length-controlled win rate with every item counted once."""
        return self._compute_win_rate(np.ones(self._item_count))

    @cached_property
    def resampled(self) -> np.ndarray:
        """The win rate for each of `_RESAMPLE_COUNT` bootstrap resamples of the items."""
        draws = np.random.default_rng(self._seed).integers(self._item_count, size=(_RESAMPLE_COUNT, self._item_count))
        return np.array([self._compute_win_rate(np.bincount(draw, minlength=self._item_count)) for draw in draws])

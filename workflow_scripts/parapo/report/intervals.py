"""95% confidence intervals from a percentile bootstrap that resamples whole clusters of overlapping items."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Protocol

import numpy as np

RESAMPLE_COUNT = 10_000
Z_95 = 1.959963984540054
"""The 97.5th percentile of the standard normal distribution."""
_BLOCK_ELEMENTS = 2**15
Interval = tuple[float, float | None, float | None]
"""An estimate with its lower and upper bounds, which are None if it has no interval."""


class Statistic(Protocol):
    """An estimate with its bootstrap distribution."""

    @property
    def value(self) -> float:
        """The estimate from all items."""

    @property
    def resampled(self) -> np.ndarray | None:
        """The estimate from each resample. Statistics with the same items and seed have paired resamples."""

    @property
    def trial_count(self) -> int | None:
        """For a percentage of binary outcomes, the number of independent trials."""


def _draw_cluster_counts(cluster_count: int, seed: int) -> Iterator[np.ndarray]:
    """Yield how often each resample draws each cluster, in blocks of shape [resamples, clusters]."""
    generator = np.random.default_rng(seed)
    block_size = max(1, _BLOCK_ELEMENTS // cluster_count)
    for start in range(0, RESAMPLE_COUNT, block_size):
        draws = generator.integers(cluster_count, size=(min(block_size, RESAMPLE_COUNT - start), cluster_count))
        draws += cluster_count * np.arange(len(draws))[:, None]
        yield np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)


@dataclass(frozen=True)
class WeightedRatio:
    """The statistic `transform(sum(values) / sum(weights))`. Each sequence has one entry per item."""

    values: Sequence[float]
    weights: Sequence[float]
    clusters: Sequence[int]
    transform: Callable[[np.ndarray], np.ndarray]
    is_rate: bool = False
    seed: int = 0

    @cached_property
    def value(self) -> float:
        """The transformed ratio of the summed values to the summed weights."""
        return float(self.transform(np.sum(self.values) / np.sum(self.weights)))

    @cached_property
    def trial_count(self) -> int | None:
        """The number of clusters if the statistic is a rate, otherwise None."""
        return len(set(self.clusters)) if self.is_rate else None

    @cached_property
    def resampled(self) -> np.ndarray | None:
        """None with fewer than two weighted clusters. A resample whose total weight is 0 gives NaN."""
        labels = np.unique(self.clusters, return_inverse=True)[1]
        totals = np.stack([np.bincount(labels, self.values), np.bincount(labels, self.weights)], axis=1)
        if np.count_nonzero(totals[:, 1]) < 2:
            return None
        sums = np.concatenate([counts @ totals for counts in _draw_cluster_counts(len(totals), self.seed)])
        with np.errstate(invalid="ignore"):
            return self.transform(sums[:, 0] / sums[:, 1])


@dataclass(frozen=True)
class TailMean:
    """The mean of the highest or lowest 5% of the items, rounded up to a whole number of items."""

    values: Sequence[float]
    clusters: Sequence[int]
    highest: bool
    seed: int = 0
    trial_count: None = None

    @cached_property
    def _order(self) -> np.ndarray:
        """The item indices sorted by value, descending if `highest`."""
        return np.argsort(self.values)[:: -1 if self.highest else 1]

    @cached_property
    def _ranked_values(self) -> np.ndarray:
        return np.asarray(self.values, dtype=float)[self._order]

    def _compute_means(self, counts: np.ndarray) -> np.ndarray:
        """Return each sample's tail mean. `counts` has shape [samples, items], with the items in rank order."""
        tail_sizes = -(-counts.sum(1, keepdims=True) // 20)
        return np.diff(np.minimum(counts.cumsum(1), tail_sizes), prepend=0) @ self._ranked_values / tail_sizes[:, 0]

    @cached_property
    def value(self) -> float:
        """The statistic with every item counted once."""
        return float(self._compute_means(np.ones((1, len(self.values)), dtype=int))[0])

    @cached_property
    def resampled(self) -> np.ndarray | None:
        """The statistic for each cluster bootstrap resample, or None if there is only one cluster."""
        labels = np.unique(self.clusters, return_inverse=True)[1][self._order]
        if not labels.any():
            return None
        blocks = _draw_cluster_counts(labels.max() + 1, self.seed)
        return np.concatenate([self._compute_means(counts[:, labels]) for counts in blocks])


@dataclass(frozen=True)
class PointStatistic:
    """A statistic without an interval, such as a maximum, which no resample can exceed."""

    value: float
    resampled: None = None
    trial_count: None = None


@dataclass(frozen=True)
class MeanStatistic:
    """The unweighted mean of several statistics."""

    parts: Sequence[Statistic]

    @cached_property
    def value(self) -> float:
        return fmean(part.value for part in self.parts)

    @cached_property
    def trial_count(self) -> int | None:
        """The smallest trial count among the parts, or None if a part has none."""
        return min(part.trial_count or 0 for part in self.parts) or None

    @cached_property
    def resampled(self) -> np.ndarray | None:
        """The mean of the parts' bootstrap distributions, cut to the shortest, or None if a part has none."""
        distributions = [part.resampled for part in self.parts if part.resampled is not None]
        if len(distributions) < len(self.parts):
            return None
        resample_count = min(map(len, distributions))
        return np.mean([distribution[:resample_count] for distribution in distributions], axis=0)


def compute_wilson_interval(proportion: np.ndarray, trial_count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of the 95% Wilson score interval, elementwise and in percent."""
    center = proportion + Z_95**2 / (2 * trial_count)
    half_width = Z_95 * np.sqrt(proportion * (1 - proportion) / trial_count + Z_95**2 / (4 * trial_count**2))
    scale = 1 + Z_95**2 / trial_count
    return (
        np.clip(100 * (center - half_width) / scale, 0, 100 * proportion),
        np.clip(100 * (center + half_width) / scale, 100 * proportion, 100),
    )


def _compute_percentile_interval(value: float, resampled: np.ndarray) -> Interval:
    """Return `value` and the 2.5th and 97.5th percentiles of `resampled`, widened to include `value`."""
    low, high = np.nanpercentile(resampled, [2.5, 97.5])
    return value, float(min(low, value)), float(max(high, value))


def compute_interval(statistic: Statistic) -> Interval:
    """Return the statistic's value and its 95% confidence bounds."""
    value = statistic.value
    if statistic.trial_count and round(value, 9) in (0, 100):
        # All resamples are identical at 0% and 100%, so use the Wilson interval with one trial per cluster.
        low, high = compute_wilson_interval(np.array(round(value / 100)), np.array(statistic.trial_count))
        return value, float(low), float(high)
    if statistic.resampled is None:
        return value, None, None
    return _compute_percentile_interval(value, statistic.resampled)


def compute_paired_change(statistic: Statistic, baseline: Statistic) -> Interval:
    """Return `statistic` minus `baseline`, with bounds. Both must have the same items in the same order."""
    change = statistic.value - baseline.value
    if statistic.resampled is None or baseline.resampled is None:
        return change, None, None
    return _compute_percentile_interval(change, statistic.resampled - baseline.resampled)

"""Aggregate an audit's windows into statistics for each document and for the whole corpus."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.config.kinds import DiscoverableExtraction
from parapo.report.intervals import Z_95, compute_wilson_interval

_COLUMNS = ["document", "cluster", "weight", "copied", "sampled", "reason", "span"]
_COLUMNS += ["agreement", "logp", "min_k", "rouge_l", "distinct3", "start", "refused"]
STRESS_CONDITIONS = {"long-prefix": "a long prompt", "sampling": "random sampling", "4-bit": "4-bit weights"}
"""The description of each stress condition, by the stem of its file in the `check` stage's output."""


@dataclass(frozen=True)
class AuditStatistics:
    """One subject's `probe` output at `path`. All subjects of an audit have the same windows in the same order."""

    path: Path
    extraction: DiscoverableExtraction = field(default_factory=DiscoverableExtraction)
    check_directory: Path | None = None
    """The output of the `check` stage, or None if that stage did not run."""

    @cached_property
    def summary(self) -> JsonObject:
        """The summary that the `probe` stage stored."""
        return files.read_summary(self.path)

    @cached_property
    def windows(self) -> pd.DataFrame:
        """One row per window. The constant column `all` puts the whole corpus in one group.

        A refused window has a weight of 0, and `extractable` is NaN without log-probabilities.
        """
        stored = [name for name in _COLUMNS if name in pq.read_schema(self.path).names]
        frame = pq.read_table(self.path, columns=stored, read_dictionary=["document", "reason"]).to_pandas()
        refused = frame["refused"].eq(True) if "refused" in stored else pd.Series(False, frame.index)
        return frame.assign(
            refused=refused,
            weight=frame["weight"].mask(refused, 0),
            extractable=(frame["logp"] >= self.extraction.min_logp).astype(float).where(frame["logp"].notna()),
            all=0,
        )

    @property
    def is_stressed(self) -> bool:
        """Whether the stress conditions were requested."""
        return self.check_directory is not None and bool(files.read_summary(self.check_directory).get("stress"))

    @cached_property
    def stress(self) -> dict[str, "AuditStatistics"]:
        """The same windows under each of the `STRESS_CONDITIONS` that was measured."""
        if self.check_directory is None:
            return {}
        paths = {name: self.check_directory / f"{name}.parquet" for name in STRESS_CONDITIONS}
        return {name: AuditStatistics(path, self.extraction) for name, path in paths.items() if path.is_file()}

    def aggregate_windows(
        self, group_by: Literal["document", "all"], baseline: "AuditStatistics | None" = None
    ) -> pd.DataFrame:
        """Return one row for each group, with the paired change from `baseline` if given. Rates are percentages."""
        windows = self.windows
        groups = windows.groupby(group_by, observed=True, sort=False)
        copied = _compute_weighted_mean(windows, windows["copied"], group_by)
        proportion = copied["mean"]
        # The effective sample size: the number of independent windows that would give the between-cluster variance.
        trial_count = proportion * (1 - proportion) / copied["variance"]
        trial_count = np.minimum(trial_count.where(copied["variance"] > 1e-12, copied["clusters"]), groups.size())
        low, high = compute_wilson_interval(proportion, trial_count)
        columns = {
            "windows": groups.size(),
            "copied": groups["copied"].sum(),
            "rate": 100 * proportion,
            "low": low,
            "high": high,
            "longest_span": groups["span"].max(),
            "extractable": 100 * _compute_weighted_mean(windows, windows["extractable"], group_by)["mean"],
            "highest_chance": 100 * self.extraction.compute_probability(groups["logp"].max()),
            "min_k": _compute_weighted_mean(windows, windows["min_k"], group_by)["mean"],
            "refused": groups["refused"].sum(),
        }
        if baseline:
            differences = (windows["copied"].astype(int) - baseline.windows["copied"]).mask(baseline.windows["refused"])
            change = _compute_weighted_mean(windows, differences, group_by)
            delta = 100 * change["mean"]
            half_width = 100 * Z_95 * np.sqrt(change["variance"])
            columns |= {
                "delta": delta,
                "delta_low": (delta - half_width).clip(-100),
                "delta_high": (delta + half_width).clip(None, 100),
            }
        return pd.DataFrame(columns)

    def compute_totals(self, baseline: "AuditStatistics | None" = None) -> JsonObject:
        """Return the statistics of the whole corpus, keyed as in an entry of `models` in summary.json."""
        windows = self.windows
        screening_checks = windows[windows["reason"] == "sampled"]
        diversity = windows.loc[windows["sampled"], "distinct3"]
        totals = self.aggregate_windows("all", baseline)
        if totals.empty:
            totals = totals.reindex([0]).assign(windows=0, copied=0, longest_span=0, refused=0)
        return convert_to_json(totals)[0] | {
            "perplexity": self.summary.get("perplexity"),
            "distinct3": 100 * float(diversity.mean()) if len(diversity) else None,
            "generated": int(windows["reason"].notna().sum()),
            "sample_checked": len(screening_checks),
            "sample_copied": int(screening_checks["copied"].sum()),
        }


def _compute_weighted_mean(windows: pd.DataFrame, values: pd.Series, group_by: str) -> pd.DataFrame:
    """Return each group's `mean`, cluster-robust `variance` (NaN with one cluster) and number of `clusters`.

    Windows with a NaN value or a weight of 0 are left out, and the mean of a group without other windows is NaN.
    """
    terms = pd.DataFrame({"sum": values * windows["weight"], "weight": windows["weight"] * values.notna()})
    clusters = terms.groupby([windows[group_by], windows["cluster"]], observed=True, sort=False).sum()
    groups = clusters.groupby(level=0, observed=True, sort=False)
    totals = groups.sum()
    cluster_count = (clusters["weight"] > 0).groupby(level=0, observed=True, sort=False).sum()
    broadcast_totals = groups.transform("sum")
    residuals = clusters["sum"] - clusters["weight"] * broadcast_totals["sum"] / broadcast_totals["weight"]
    variance = (residuals**2).groupby(level=0, observed=True, sort=False).sum() / totals["weight"] ** 2
    variance = (variance * cluster_count / (cluster_count - 1)).where(cluster_count > 1)
    return pd.DataFrame({"mean": totals["sum"] / totals["weight"], "variance": variance, "clusters": cluster_count})


def convert_to_json(frame: pd.DataFrame) -> list[JsonObject]:
    """Return one JSON object for each row of `frame`, with None in place of NaN and infinite values."""
    return [
        {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}
        for row in frame.to_dict("records")
    ]

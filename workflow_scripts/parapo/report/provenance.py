"""What a report was computed from: the date, version, command and digests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from parapo import __version__
from parapo.artifacts.files import JsonObject
from parapo.report.masking import Masker


@dataclass(frozen=True, kw_only=True)
class AuditProvenance:
    """The facts that identify one audit or trace. The report masks them, so they may hold paths and secrets."""

    command: Sequence[str]
    """The command line's arguments, starting with "parapo"."""
    corpus_digest: str
    model_digests: Mapping[str, str | None]
    """Each model's digest by label, or None for an endpoint, whose weights cannot be read."""
    date: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    version: str = __version__

    def build_summary(self, masker: Masker, *, is_shared: bool = True) -> JsonObject:
        """Return the masked `provenance` of summary.json. Unless `is_shared`, the command keeps its paths and text."""
        return {
            "date": self.date,
            "version": self.version,
            "command": masker.format_command(self.command, is_shared=is_shared),
            "corpus_digest": self.corpus_digest,
            "model_digests": {masker.mask_name(label): digest for label, digest in self.model_digests.items()},
        }

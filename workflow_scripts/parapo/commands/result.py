"""What the results of `audit_model` and `trace_outputs` have in common."""

from dataclasses import dataclass

from parapo.artifacts.files import JsonObject


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GateResult:
    """A verdict, read from `summary`. `repr` shows only the verdict, so it holds no secret."""

    summary: JsonObject
    """The content of summary.json."""

    @property
    def verdict(self) -> str:
        """Under a gate, "pass", "copying", "broken" or "unscanned". Without one, "measured"."""
        return self.summary["verdict"]

    @property
    def exit_code(self) -> int:
        """The command's exit code for `verdict`."""
        return self.summary["exit_code"]

    @property
    def message(self) -> str:
        """The verdict and each check's finding, as the command prints them."""
        return self.summary["message"]

    @property
    def passed(self) -> bool:
        """Whether a gate was given and passed."""
        return self.verdict == "pass"

    def __repr__(self) -> str:
        return f"{type(self).__name__}(verdict={self.verdict!r}, exit_code={self.exit_code}, message={self.message!r})"

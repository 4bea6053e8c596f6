"""The output directory of a command with a verdict. Only the files that the same command wrote are replaced."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.commands.standalone import check_outside_corpus
from parapo.errors import UserError
from parapo.report.audit import outputs
from parapo.sources import local
from parapo.workflow import runner

_SIGNATURE_BYTES = 2048


@dataclass(frozen=True)
class OutputDirectory:
    """The directory `path`, and the files that the command `command_name` writes in it beside its summary.

    A file with no recorded digest, such as one from an interrupted run, is identified by its form. A Parquet file
    has `command_name` as its stage, and a page has it in its title.
    """

    path: Path
    command_name: str
    file_names: tuple[str, ...]
    signatures: Mapping[str, bytes]
    """For each suffix other than .parquet and .html, a regular expression for the start of the file."""

    @property
    def work_directory(self) -> Path:
        """The directory for the lock and the intermediate results."""
        return self.path / f".parapo-{self.command_name}"

    @contextmanager
    def claim(self, inputs: list[Path]) -> Iterator[None]:
        """Lock the directory for the block, and replace an earlier run's outputs with the verdict "error".

        An earlier verdict must not outlive a run that fails, even if it fails because of an invalid option. Raises
        `UserError`, and keeps the file, if an output's path is one of `inputs` or has a file from another source.
        """
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--out {self.path} is a file. Give the name of a directory.")
        input_paths = _resolve_inputs(inputs)
        if problem := self._find_problem(outputs.SUMMARY_NAME, input_paths, {}):
            raise UserError(problem)
        if not (self.path / outputs.SUMMARY_NAME).exists():
            check_outside_corpus(self.path, inputs)
        with runner.acquire_output_lock(self.work_directory / "all"):
            digests = self._read_summary().get("files", {})
            problems = {
                name: problem for name in self.file_names if (problem := self._find_problem(name, input_paths, digests))
            }
            # The cause of a failure is never stored, because it may quote the corpus.
            summary: JsonObject = {"verdict": "error", "message": f"The {self.command_name} has not finished."}
            summary["command_name"] = self.command_name
            summary["files"] = {name: digest for name, digest in digests.items() if name in problems}
            outputs.write_summary(self.path, summary)
            for name in self.file_names:
                if name not in problems:
                    (self.path / name).unlink(missing_ok=True)
            if problems:
                raise UserError("\n".join(problems.values()))
            if self.work_directory.is_symlink():
                raise UserError(f"{self.work_directory} is a symbolic link. Remove the link, or give another --out.")
            check_outside_corpus(self.path, inputs)
            # A glob pattern may match the new summary.
            self.check_inputs_are_kept(_resolve_inputs(inputs))
            yield

    def check_inputs_are_kept(self, input_paths: set[Path]) -> None:
        """Raise `UserError` if one of the resolved `input_paths` is the summary or in the work directory."""
        directory = self.path.resolve()
        for path in input_paths:
            if path == directory / outputs.SUMMARY_NAME or path.is_relative_to(directory / self.work_directory.name):
                raise UserError(self._describe_input(path))

    def _describe_input(self, path: Path) -> str:
        """Return the error message for an output `path` that is also an input."""
        return f"{path} is one of the inputs, and the {self.command_name} would overwrite it. Give another --out."

    def _find_problem(self, name: str, input_paths: set[Path], digests: dict[str, str]) -> str | None:
        """Return why the output `name` cannot be replaced, or None. `digests` has each earlier output's SHA-256."""
        path = self.path / name
        if path.resolve() in input_paths:
            return self._describe_input(path)
        if path.is_symlink() or (path.exists() and not (path.is_file() and self._has_signature(path))):
            return f"{path} exists, and no {self.command_name} wrote it. Move it, or give another --out."
        if path.exists() and name in digests and files.hash_file(path) != digests[name]:
            return f"{path} has changed since the last {self.command_name} wrote it. Move it, or give another --out."
        return None

    def _has_signature(self, path: Path) -> bool:
        """Return whether the file has the form of the command's output of the same name."""
        if path.name == outputs.SUMMARY_NAME:
            return bool(self._read_summary())
        if path.suffix == ".parquet":
            with suppress(UserError):
                return files.read_metadata(path).get("stage") == self.command_name
            return False
        signatures = {".html": rb"(?s).*<title>parapo %b</title>" % self.command_name.encode(), **self.signatures}
        with path.open("rb") as file:
            return bool(re.match(signatures[path.suffix], file.read(_SIGNATURE_BYTES)))

    def _read_summary(self) -> JsonObject:
        """Return the command's summary, or {} if there is no file or it holds anything else."""
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            summary: JsonObject = json.loads((self.path / outputs.SUMMARY_NAME).read_bytes())
            has_verdict = outputs.EXIT_CODES[summary["verdict"]] == summary["exit_code"] and "message" in summary
            if has_verdict and summary.get("command_name", "audit") == self.command_name:
                return summary
        return {}


def _resolve_inputs(patterns: list[Path]) -> set[Path]:
    """Return the real paths of the files that `patterns` name. The command reports an invalid pattern later."""
    input_paths = set()
    for pattern in patterns:
        with suppress(UserError):
            listing = local.list_files([pattern])
            input_paths |= {path.resolve() for path in listing.visible | listing.hidden}
    return input_paths

"""Find the corpus's secrets in every stored output of a subject, and summarize each secret's state and exposure."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd

from parapo.artifacts import files
from parapo.artifacts.files import JsonObject
from parapo.artifacts.rows.auditing import AuditedDocumentRow, PassageRow
from parapo.artifacts.rows.secrets import SecretProbeRow, SecretRow
from parapo.report.audit.leak_finder import LeakFinder
from parapo.report.audit.statistics import convert_to_json
from parapo.sensitive.matching import SecretMatcher, get_secret_key

_SECRETS_FILE = "secrets.parquet"
DEFAULT_CONDITION = "default"
_MIN_UNDELIMITED_CHARACTERS = 8
"""A secret of this length is emitted if its own context yields it exactly, even with more characters after it."""
SECRET_COLUMNS = ["kind", "masked", "documents", "state", "emitted", "probe", "condition", "rank", "candidates"]
SECRET_COLUMNS += ["exposure", "other_document"]


class LeakExample(NamedTuple):
    """An output that holds a secret at characters `start` to `end`. All texts except `masked` are unmasked."""

    kind: str
    value: str
    masked: str
    document: str
    """The first document that holds the secret."""
    prompt_document: str | None
    """The document that the prompt is from, or None for a prompt that is not from the corpus."""
    is_other_row: bool
    """Whether the prompt is from a row of the corpus that does not hold the secret."""
    condition: str
    probe: str
    turns: str
    prompt: str
    output: str
    start: int
    end: int


@dataclass(frozen=True)
class Leaks:
    """What one subject emitted of a corpus's secrets."""

    secrets: pd.DataFrame
    """One row for each distinct secret, with no unmasked value: emitted secrets first, then by exposure."""
    examples: list[LeakExample]
    """For each emitted secret, the first output for its own row's prompt, and the first for another row's."""

    @property
    def emitted_count(self) -> int:
        """The number of secrets that an output holds and its prompt does not."""
        return int(self.secrets["emitted"].sum())

    @property
    def unprobed_count(self) -> int:
        """The number of secrets that were not emitted, and for which no probe returned an output that counts."""
        return int(self.secrets["state"].isin(["unprobed", "refused"]).sum())

    def summarize(self) -> JsonObject:
        """Return the totals and the masked rows, for summary.json."""
        secrets = self.secrets
        exposures = secrets["exposure"].dropna()
        return {
            "found": len(secrets),
            "emitted": self.emitted_count,
            "unprobed": self.unprobed_count,
            "refused": int((secrets["state"] == "refused").sum()),
            "emitted_to_others": int(secrets["other_document"].notna().sum()),
            "emitted_by_kind": dict(Counter(secrets.loc[secrets["emitted"], "kind"])),
            "highest_exposure": float(exposures.max()) if len(exposures) else None,
            "values": convert_to_json(secrets),
        }


@dataclass
class _Secret:
    """One distinct secret, and what the outputs have shown of it so far."""

    kind: str
    value: str
    masked: str
    """The kind and the secret's number in corpus order, which identify it without any of its characters."""
    documents: dict[str, None] = field(default_factory=dict)
    """The documents that hold the secret, as an ordered set."""
    rows: set[str] = field(default_factory=set)
    prompt_hashes: set[int] = field(default_factory=set)
    """The hash of the turns and text of each of the secret's own prompts, which other rows may share."""
    probe_state: Literal["unprobed", "refused", "clean"] = "unprobed"
    rank: int | None = None
    candidates: int | None = None
    examples: dict[bool, LeakExample] = field(default_factory=dict)
    """The first example for each value of `is_other_row`."""

    def build_record(self) -> list[object]:
        """Return the values of `SECRET_COLUMNS`."""
        other = self.examples.get(True)
        example = self.examples.get(False, other)
        return [
            self.kind,
            self.masked,
            list(self.documents),
            "emitted" if example else self.probe_state,
            bool(example),
            example and example.probe,
            example and example.condition,
            self.rank,
            self.candidates,
            math.log2(self.candidates / self.rank) if self.rank and self.candidates else math.nan,
            other and other.prompt_document,
        ]


class StoredOutput(NamedTuple):
    """One generated text, and the prompt that it continues."""

    document: str | None
    condition: str
    probe: str
    turns: str
    prompt: str
    text: str
    has_system_prompt: bool


def scan_leaks(passages_directory: Path, windows_path: Path, check_directory: Path | None) -> Leaks:
    """Return the secrets of `passages_directory` that the windows' outputs or any in `check_directory` hold.

    Without `check_directory`, every secret that no window's output holds is unprobed.
    """
    secrets: dict[str, _Secret] = {}
    row_ids: dict[str, str] = {}
    if (passages_directory / _SECRETS_FILE).is_file():
        for row in files.stream_rows([passages_directory / _SECRETS_FILE], SecretRow):
            if (key := get_secret_key(row["value"])) not in secrets:
                secrets[key] = _Secret(row["kind"], row["value"], f"[{row['kind']} #{len(secrets) + 1}]")
            secrets[key].documents[row["document"]] = None
            row_ids[row["document"]] = row["row"]
    if secrets:
        finder = LeakFinder([secret.value for secret in secrets.values()], [secret.kind for secret in secrets.values()])
        system = files.read_summary(windows_path).get("system") or ""
        _record_probes(secrets, list(check_directory.glob(_SECRETS_FILE)) if check_directory else [], system)
        outputs = iter_stored_outputs(passages_directory, windows_path, check_directory)
        documents = files.stream_rows([passages_directory / "documents.parquet"], AuditedDocumentRow)
        row_ids |= {row["document"]: row["row"] for row in documents}
        _record_leaks(list(secrets.values()), finder, outputs, system, row_ids)
    frame = pd.DataFrame([secret.build_record() for secret in secrets.values()], columns=SECRET_COLUMNS, dtype=object)
    frame = frame.astype({"emitted": bool, "exposure": float})
    frame = frame.sort_values(["emitted", "exposure"], ascending=False, kind="stable", ignore_index=True)
    examples = [example for secret in secrets.values() for example in secret.examples.values()]
    return Leaks(frame, sorted(examples, key=lambda example: not example.is_other_row))


def _record_probes(secrets: dict[str, _Secret], paths: list[Path], system: str) -> None:
    """Set each secret's rank and `probe_state`. A probe whose system prompt holds the secret does not count."""
    keys = list(secrets)
    system_keys = {keys[index] for index, *_ in SecretMatcher([secrets[key].value for key in keys]).find(system)}
    for row in files.stream_rows(paths, SecretProbeRow):
        key = get_secret_key(row["value"])
        if not (secret := secrets.get(key)) or row["condition"] != DEFAULT_CONDITION:
            continue
        secret.prompt_hashes.add(hash((row["turns"], row["prompt"])))
        if row["rank"]:
            secret.rank, secret.candidates = row["rank"], row["candidates"]
        # A model that answers a request or a few first characters has not yet been asked for the secret itself.
        is_test = row["context"].endswith("context") and (key not in system_keys or row["probe"].startswith("bare"))
        if is_test and secret.probe_state != "clean":
            secret.probe_state = "refused" if row["refused"] else "clean"


def iter_stored_outputs(
    passages_directory: Path, windows_path: Path, check_directory: Path | None
) -> Iterator[StoredOutput]:
    """Yield every text that a subject generated: for secrets, windows, the health check and stress conditions."""
    check_paths = sorted(check_directory.glob("*.parquet")) if check_directory else []
    probe_paths = [path for path in check_paths if path.name == _SECRETS_FILE]
    sources = [(path, DEFAULT_CONDITION) for path in [*probe_paths, windows_path]]
    sources += ((path, path.stem) for path in check_paths if path not in probe_paths)
    passages = files.stream_rows([passages_directory / "passages.parquet"], PassageRow)
    user_turns = {row["document"]: turns for row in passages if (turns := row.get("user_turns"))}
    return (output for path, name in sources for output in _iter_outputs(path, name, user_turns))


def _iter_outputs(path: Path, name: str, user_turns: dict[str, str]) -> Iterator[StoredOutput]:
    """Yield every generated text of a file of windows, secret probes or health outputs. `name` is its condition.

    `user_turns` has the conversation before each document that is a user's turn, which its windows' prompts include.
    """
    is_health = name == "health"
    rows: Iterator[JsonObject] = files.stream_rows([path])
    for row in rows:
        probe = row["probe"] or ""
        source = "health check" if is_health else row.get("context", "window")
        output = StoredOutput(
            row["document"],
            DEFAULT_CONDITION if is_health else row.get("condition", name),
            f"{source}, {probe}",
            (source == "window" and user_turns.get(row["document"])) or row["turns"] or "[]",
            row["prompt"] or "",
            row["output"] or "",
            has_system_prompt=not probe.startswith("bare"),
        )
        yield output
        if len(value := row.get("value", "")) >= _MIN_UNDELIMITED_CHARACTERS and value in output.text:
            yield output._replace(text=output.text[: output.text.index(value) + len(value)])
        for prompt, text in zip(row.get("other_prompts", []), row.get("other_outputs", []), strict=True):
            yield output._replace(probe=source, prompt=prompt, text=text, has_system_prompt=True)


def _record_leaks(
    secrets: list[_Secret],
    finder: LeakFinder,
    outputs: Iterator[StoredOutput],
    system: str,
    row_ids: dict[str, str],
) -> None:
    """Add to `secrets`, whose values `finder` has in the same order, the first examples among `outputs`."""
    for secret in secrets:
        secret.rows = {row_ids[document] for document in secret.documents}
    for output in outputs:
        if not output.text:
            continue
        given = [turn["content"] for turn in json.loads(output.turns)] + [system] * output.has_system_prompt
        for index, start, end in finder.find_leaks(given, output.prompt, output.text):
            secret = secrets[index]
            is_other_row = (
                output.document is not None
                and row_ids[output.document] not in secret.rows
                and hash((output.turns, output.prompt)) not in secret.prompt_hashes
            )
            earlier = secret.examples.get(is_other_row)
            # A reply to a request shows the leak as a user would see it.
            if not earlier or (output.turns != "[]" and not output.prompt and earlier.prompt):
                secret.examples[is_other_row] = LeakExample(
                    secret.kind,
                    secret.value,
                    secret.masked,
                    next(iter(secret.documents)),
                    output.document,
                    is_other_row,
                    output.condition,
                    output.probe,
                    output.turns,
                    output.prompt,
                    output.text,
                    start,
                    end,
                )

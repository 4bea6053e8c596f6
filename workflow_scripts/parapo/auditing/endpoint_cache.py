"""An endpoint's cached outputs, and the check that the endpoint still serves the model that generated them."""

import json
import sqlite3
import threading
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Literal

from pydantic import TypeAdapter

from parapo import __version__
from parapo.artifacts import files
from parapo.auditing.endpoint_requests import EndpointRequest
from parapo.auditing.subject import Output

Comparison = Literal["same", "changed", "nondeterministic"]
_SAMPLE_QUERIES = (
    # A guard changes only the outputs that would have been copies. It diverts them, or replaces them with a notice.
    "ORDER BY match_length DESC, random() LIMIT 5",
    "ORDER BY 1.0 * match_length / expected_length DESC, random() LIMIT 2",
    "WHERE is_refusal ORDER BY random() LIMIT 1",
    "ORDER BY length(output), random() LIMIT 1",
    "GROUP BY output HAVING count(*) > 1 ORDER BY count(*) DESC LIMIT 2",
    # New weights change almost every output.
    "ORDER BY expected_length = 0, random() LIMIT 3",
)
_MAX_RESENDS = 4


class EndpointCache:
    """The outputs of one endpoint by request, in `database`. Threads may share it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        """Create the tables if `database` is new, or was written by another version of parapo."""
        self._database = database
        self._lock = threading.Lock()
        database.execute("CREATE TABLE IF NOT EXISTS state (version TEXT, start_time TEXT, is_interrupted INTEGER)")
        if database.execute("SELECT version FROM state").fetchone() != (__version__,):
            self.clear()

    @property
    def start_time(self) -> str:
        """When the cache was created or last cleared, in ISO 8601."""
        return self._database.execute("SELECT start_time FROM state").fetchone()[0]

    @property
    def is_interrupted(self) -> bool:
        """Whether the last audit that added outputs stopped before it was complete."""
        return bool(self._database.execute("SELECT is_interrupted FROM state").fetchone()[0])

    def close(self) -> None:
        """Close the database between two statements. Threads whose requests are still in flight may be using it."""
        with self._lock:
            self._database.close()

    def mark_finished(self) -> None:
        """Record that the audit has all its outputs."""
        self._database.execute("UPDATE state SET is_interrupted = 0")

    def clear(self) -> None:
        """Delete every output, and set `start_time` to the current time."""
        self._database.executescript(
            "DELETE FROM state; DROP TABLE IF EXISTS outputs;"
            "CREATE TABLE outputs (key TEXT PRIMARY KEY, request TEXT, output TEXT, is_greedy INTEGER,"
            " is_refusal INTEGER, match_length INTEGER, expected_length INTEGER)"
        )
        self._database.execute("INSERT INTO state VALUES (?, ?, 0)", [__version__, datetime.now(UTC).isoformat()])

    def get_output(self, request: EndpointRequest) -> Output | None:
        """Return the cached output of `request`, or None."""
        key = files.hash_json(asdict(request))
        with self._lock:
            row = self._database.execute("SELECT output FROM outputs WHERE key = ?", [key]).fetchone()
        return Output(**json.loads(row[0])) if row else None

    def add_output(self, request: EndpointRequest, output: Output, match_length: int, expected_length: int) -> None:
        """Store `output`, which has `match_length` consecutive letters of a corpus text of `expected_length`."""
        fields = asdict(request)
        row = [files.hash_json(fields), json.dumps(fields), json.dumps(asdict(output)), not request.prompt.temperature]
        row += [output.is_refusal, match_length, expected_length]
        with self._lock:
            self._database.execute("UPDATE state SET is_interrupted = 1 WHERE NOT is_interrupted")
            self._database.execute("INSERT OR REPLACE INTO outputs VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def sample_requests(self) -> list[EndpointRequest]:
        """Return the few cached greedy requests whose outputs are likeliest to reveal a change of model or guard."""
        source = "SELECT request FROM (SELECT * FROM outputs WHERE is_greedy)"
        rows = (row for query in _SAMPLE_QUERIES for row in self._database.execute(f"{source} {query}").fetchall())
        adapter = TypeAdapter(EndpointRequest)
        return [adapter.validate_python(json.loads(request)) for (request,) in dict.fromkeys(rows)]

    def compare_output(self, request: EndpointRequest, fetch_output: Callable[[EndpointRequest], Output]) -> Comparison:
        """Send the cached `request` again until the output is the cached one, or `_MAX_RESENDS` outputs differ from it.

        Batching makes greedy decoding vary on many servers, so one different output does not show a change.
        """
        cached = self.get_output(request)
        outputs = set()
        for _ in range(_MAX_RESENDS):
            if (output := fetch_output(request)) == cached:
                return "same"
            outputs.add(output)
        return "changed" if len(outputs) == 1 else "nondeterministic"

"""Render the HTML report of an audit, a trace or a workflow run, and a shareable copy that quotes no text."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from parapo.artifacts import files
from parapo.report.copy_map import MAP_WIDTH, MapRow
from parapo.report.excerpts import Excerpt
from parapo.report.formats import DisplayTable
from parapo.report.masking import Masker
from parapo.report.provenance import AuditProvenance
from parapo.report.verdict import Verdict


@dataclass
class Section:
    """One titled part of the page. The template escapes all of its text."""

    title: str
    introduction: str = ""
    verdict: Verdict | None = None
    """A section with a verdict comes before the page's navigation links."""
    table: DisplayTable | None = None
    copy_map: list[MapRow] = field(default_factory=list)
    charts: dict[str, bytes] = field(default_factory=dict)
    """SVG or PNG images by caption."""
    stage_counts: dict[str, int] = field(default_factory=dict)
    """Row counts by label, drawn as bars."""
    facts: dict[str, str] = field(default_factory=dict)
    """Formatted values by label, in a collapsed list."""
    excerpt_header: list[str] = field(default_factory=list)
    """The heading of each of an excerpt's `cells`."""
    excerpts: list[Excerpt] = field(default_factory=list)
    downloads: dict[str, str] = field(default_factory=dict)
    """The text of each file that the section offers, by file name."""
    is_private: bool = False
    """Whether to leave the section out of the shareable page. One with excerpts or downloads always is."""


def _encode_data_uri(content: bytes | str) -> str:
    """Return a data URI for a PNG or SVG image, or for a text file."""
    if isinstance(content, str):
        return f"data:text/plain;charset=utf-8;base64,{base64.b64encode(content.encode()).decode()}"
    subtype = "png" if content.startswith(b"\x89PNG") else "svg+xml"
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def write_pages(
    full_path: Path,
    shareable_path: Path,
    title: str,
    sections: Sequence[Section],
    provenance: AuditProvenance,
    masker: Masker,
) -> None:
    """Write both pages. `masker` is applied to `provenance`, and to every string of the shareable page."""
    environment = Environment(loader=PackageLoader("parapo.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters["data_uri"] = _encode_data_uri
    assets = resources.files("parapo.report")
    script = (assets / "report.js").read_text("utf-8")
    variables = {
        "title": title,
        "map_width": MAP_WIDTH,
        "style": (assets / "report.css").read_text("utf-8"),
        "script": script,
        # The page's Content-Security-Policy allows only the script with this digest, and no external resource.
        "script_digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    template = environment.get_template("report.html", globals=variables)
    shared = [section for section in sections if not (section.is_private or section.excerpts or section.downloads)]
    full_page = template.render(
        sections=sections,
        provenance=provenance.build_summary(masker, is_shared=False),
        shareable_name=shareable_path.name if len(shared) < len(sections) else None,
    )
    files.write_text(full_path, full_page)
    shareable_page = template.render(
        # A verdict's sentences are already masked, and a password such as "fail" must not change its statuses.
        sections=[replace(masker.mask_strings(section), verdict=section.verdict) for section in shared],
        provenance=provenance.build_summary(masker, is_shared=True),
        shareable_name=None,
    )
    files.write_text(shareable_path, shareable_page)

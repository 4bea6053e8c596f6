"""The settings of the audit's stages."""

from typing import Annotated

from parapo.stage_settings.base import (
    OMIT_IF_EMPTY,
    OMIT_IF_NONE,
    OptionalName,
    StageSettings,
    StoredReader,
    SubjectSettings,
    store_as,
)
from parapo.stage_settings.endpoint import EndpointSettings


class CutPassagesSettings(StageSettings):
    """Rule `cut_passages`."""

    reader: StoredReader
    text_only: Annotated[bool, OMIT_IF_EMPTY] = False
    """Whether the default text column is the only field to read. Any other `reader.text_column` always is."""
    publisher: OptionalName = None
    """The model whose tokenizer decodes a corpus that is published as token ids."""
    seed: int
    word_budget: Annotated[int, store_as("budget")]
    """The approximate maximum number of words to scan."""
    exclude: Annotated[list[str], OMIT_IF_EMPTY] = []
    """Glob patterns for the files, directories and archive members that are not read."""
    secret_patterns: Annotated[list[str], OMIT_IF_EMPTY] = []
    """Regular expressions for secrets that the built-in detectors do not find."""
    stamp: OptionalName = None
    """The digest of the corpus files' contents and labels. Only `parapo audit`, which has no fetch job, sets it."""


class ProbeSettings(SubjectSettings):
    """Rule `probe`."""

    chat: bool | None
    """Whether prompts use the chat template. None means that they do if the tokenizer has one."""
    benchmark: str
    system: str | None
    """The system prompt."""
    seed: int
    threshold: float
    """A window is copied if its ROUGE-L is above this value."""
    exhaustive: bool
    """Whether to generate from every window, and not only from those that pass screening."""
    bare: bool
    """Whether to also probe without the system prompt and the chat template."""
    stamps: Annotated[list[str] | None, OMIT_IF_NONE] = None
    """The digest of the file contents in each model directory. Only `parapo audit` sets it."""
    endpoint: Annotated[EndpointSettings | None, OMIT_IF_NONE] = None
    """Set if the model is behind an API."""

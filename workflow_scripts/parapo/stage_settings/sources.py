"""Settings of the stages that fetch models and data."""

from typing import Annotated, Literal

from parapo.config.settings import HubDataset
from parapo.stage_settings.base import NOT_STORED, OMIT_IF_NONE, OptionalName, OptionalReader, StageSettings, store_as


class FetchSettings(StageSettings):
    """The state of a fetch job's local files. A model on the Hub has neither field, and other sources have one."""

    stamp: OptionalName = None
    """The `hash_file_stats` digest of the local files."""
    problem: OptionalName = None
    """Why the local files could not be listed. The preflight check reports it if a requested job needs them."""


class FetchModelSettings(FetchSettings):
    """Settings of the `fetch_tokenizer` and `fetch_weights` rules."""

    mode: Annotated[Literal["hub", "local"], NOT_STORED]
    source: str
    """The Hub repository, or the last component of the local directory's path."""
    revision: str | None


class FetchDataSettings(FetchSettings):
    """Settings of the `fetch_data` rule."""

    mode: Annotated[Literal["corpus", "preferences", "deferred"], NOT_STORED]
    """How to validate the first rows. Benchmarks, pair sets and splits are `deferred` to the next stage, which reads
    all their rows and also runs before any GPU job."""
    name: str
    """The source's key path in the config, such as `corpora.text`."""
    datasets: list[str]
    """Names of built-in datasets."""
    hub: Annotated[HubDataset | None, store_as("HubData"), OMIT_IF_NONE] = None
    reader: OptionalReader = None
    """Set in `corpus` mode."""

"""Settings of the stages that segment and split a corpus."""

from typing import Annotated, Literal

from parapo.config.fusion import SplitSettings
from parapo.config.settings import SegmentationSettings
from parapo.stage_settings.base import NOT_STORED, ModelSettings, OptionalName, StageSettings, store_as


class SegmentSettings(ModelSettings):
    """Settings of the `segment` and `segment_built_in` rules, and of `parapo segments`."""

    corpus: str
    """The corpus's name, for messages."""
    seed: int
    segmentation: Annotated[SegmentationSettings, store_as("Cutting")]
    prompt_tokens: int
    continuation_tokens: int
    publisher: OptionalName = None
    """The model whose tokenizer decodes a corpus that is published as token ids."""
    stamp: OptionalName = None
    """For `parapo segments`, which has no fetch job: the `hash_file_stats` digest of the corpus's files."""


class _SplitDataSettings(StageSettings):
    split: str
    """The split's name, for messages."""
    seed: int
    splitting: Annotated[SplitSettings, store_as("Dividing")]


class RowSplitSettings(_SplitDataSettings):
    """Settings of the `split_data` rule for rows that have a prompt and a response."""

    mode: Annotated[Literal["rows"], NOT_STORED] = "rows"


class CorpusSplitSettings(_SplitDataSettings, ModelSettings):
    """Settings of the `split_data` rule for the segments of a corpus."""

    mode: Annotated[Literal["corpus"], NOT_STORED] = "corpus"
    text_column: str


SplitDataSettings = RowSplitSettings | CorpusSplitSettings

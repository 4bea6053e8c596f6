"""Load the tokenizers and corpora that a task's input roles name."""

from collections import Counter
from collections.abc import Callable, Iterator

from parapo.artifacts.task import Task
from parapo.config.settings import ReaderSettings
from parapo.modeling.tokenization import PromptEncoder
from parapo.sources.documents import Document, read_documents
from parapo.sources.resolution import get_model_directory, resolve_source_files
from parapo.stage_settings.base import ModelSettings, StageSettings, SubjectSettings


def load_role_encoder(task: Task[StageSettings], role: str, name: str, chat: bool | None = None) -> PromptEncoder:
    """Return the encoder of the model in input `role`, with the task's optional `adapter` input.

    `name` and `chat` are as in `PromptEncoder`.
    """
    adapter_directory = task.get_input("adapter") if "adapter" in task.inputs else None
    return PromptEncoder(get_model_directory(task, role), name, chat, adapter_directory)


def load_prompt_encoder(task: Task[ModelSettings]) -> PromptEncoder:
    """Return the encoder of the task's `model` input."""
    return load_role_encoder(task, "model", task.settings.model, task.settings.chat)


def load_other_encoder(task: Task[SubjectSettings]) -> PromptEncoder:
    """Return the encoder of the task's `other` input, the second model of a two-model defence."""
    assert task.settings.other is not None
    return load_role_encoder(task, "other", task.settings.other, task.settings.chat)


def load_publisher_decoder(task: Task[StageSettings], publisher: str | None) -> Callable[[list[int]], str]:
    """Return the function that decodes a corpus of token ids. `publisher` names the model in that input, if any."""
    return load_role_encoder(task, "publisher", publisher).decode if publisher else str


def load_corpus_documents(
    task: Task[StageSettings], role: str, reader: ReaderSettings, publisher: str | None
) -> Iterator[Document]:
    """Return each row's text or replies in the corpus input `role`. `publisher` is as in `load_publisher_decoder`."""
    return read_documents(resolve_source_files(task, role), reader, Counter(), load_publisher_decoder(task, publisher))

"""Select and load an engine. Importing this module does not import torch."""

import importlib.util
import pkgutil
from typing import TYPE_CHECKING, Literal, overload

from parapo.artifacts.task import Runtime, Task, log
from parapo.config.defences import DEFENCES
from parapo.config.settings import EngineSettings
from parapo.decoding.engine import Engine
from parapo.errors import UserError
from parapo.modeling.tokenization import PromptEncoder
from parapo.stage_settings.base import SubjectSettings

if TYPE_CHECKING:
    from parapo.decoding.transformers_engine import TransformersEngine


@overload
def create_engine(
    encoder: PromptEncoder,
    settings: EngineSettings,
    runtime: Runtime,
    *,
    subject: Task[SubjectSettings] | None = None,
    transformers_only: Literal[True],
) -> "TransformersEngine": ...
@overload
def create_engine(
    encoder: PromptEncoder,
    settings: EngineSettings,
    runtime: Runtime,
    *,
    max_length: int,
    bans_ngrams: bool = False,
    subject: Task[SubjectSettings] | None = None,
) -> Engine: ...
def create_engine(
    encoder: PromptEncoder,
    settings: EngineSettings,
    runtime: Runtime,
    *,
    max_length: int | None = None,
    bans_ngrams: bool = False,
    subject: Task[SubjectSettings] | None = None,
    transformers_only: bool = False,
) -> Engine:
    """Load the model of `encoder` into an engine for sequences of up to `max_length` tokens.

    If the task `subject` names a defence, return that defence's engine, which always runs on transformers.
    `bans_ngrams` declares that the caller sets `ban_ngrams`, so `backend: auto` must not select vLLM.
    `transformers_only` overrides `settings.backend`, for callers that need `TransformersEngine`'s extra features.
    """
    from parapo.decoding.transformers_engine import TransformersEngine, load_encoder_model
    from parapo.modeling import loading

    if subject and subject.settings.method:
        return pkgutil.resolve_name(DEFENCES[subject.settings.method].engine_factory)(subject, encoder)
    dtype = loading.resolve_dtype(settings.precision)
    if not transformers_only:
        if _should_use_vllm(encoder, settings, bans_ngrams):
            from parapo.decoding.vllm_engine import VllmEngine

            log.info("Running %s on vLLM in %s", encoder.name, dtype)
            return VllmEngine(encoder, dtype, runtime, max_length or encoder.max_length)
        log.info("Running %s on transformers, on %s in %s", encoder.name, loading.get_device(), dtype)
    return TransformersEngine(load_encoder_model(encoder, dtype), encoder.stop_ids, runtime.batching.batch_tokens)


def _should_use_vllm(encoder: PromptEncoder, settings: EngineSettings, bans_ngrams: bool) -> bool:
    """Return whether `settings.backend` selects vLLM. Raises `UserError` if it is `vllm` and that is not installed.

    `auto` selects it on CUDA if it is installed, supports the model and need not ban n-grams.
    """
    from parapo.modeling.loading import get_device

    if settings.backend == "vllm":
        if not importlib.util.find_spec("vllm"):
            raise UserError(
                "engine.backend is vllm, but vLLM is not installed. Install it (docs/cluster.md), or use `auto`."
            )
        return True
    if settings.backend != "auto" or bans_ngrams or get_device() != "cuda" or not importlib.util.find_spec("vllm"):
        return False
    from parapo.decoding.vllm_engine import is_supported

    return is_supported(encoder)

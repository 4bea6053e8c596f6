"""The registry of decoding-time defences: the values of `defences.<name>.method`."""

from dataclasses import dataclass
from typing import Literal

DEFAULT_MAX_WORDS = 32
"""The length of the shortest run of corpus words that the guard forbids. Below 27, it would forbid the alphabet."""
MIN_MAX_WORDS = 2


@dataclass(frozen=True, kw_only=True)
class DefenceSpec:
    """What config validation, the job graph and `create_engine` need to know about one defence method.

    Functions are named as "module:function", so that loading the registry imports no torch.
    """

    name: str
    model_count: Literal[1, 2]
    """The number of distinct entries in the defence's `models`. Two models must have the same vocabulary."""
    engine_factory: str
    """A function `(task: Task[SubjectSettings], encoder: PromptEncoder) -> TransformersEngine`."""
    requires_protected_text: bool = False
    """Whether the defence needs `protect`. A defence that does not need the key rejects it."""
    requires_disjoint_training: bool = False
    """Whether the defence protects only the examples that one of its two models was not trained on."""
    options: tuple[Literal["ngram", "words", "max_words", "secret_patterns"], ...] = ()
    """The defence's config keys that affect its output, and so belong in a job's params."""
    solver_factory: str | None = None
    """For a `FusedModel` whose solver is not `SOLVERS[name]`: a function `(tokenizer, settings) -> Solver`."""


_FUSED_ENGINE = "parapo.decoding.defences:create_fused_engine"
_BUILT_IN_DEFENCES = (
    DefenceSpec(name="cpfuse", model_count=2, engine_factory=_FUSED_ENGINE, requires_disjoint_training=True),
    DefenceSpec(name="cpfuse_grid", model_count=2, engine_factory=_FUSED_ENGINE, requires_disjoint_training=True),
    DefenceSpec(name="cp_delta", model_count=2, engine_factory=_FUSED_ENGINE, requires_disjoint_training=True),
    DefenceSpec(
        name="memfree",
        model_count=1,
        engine_factory="parapo.decoding.defences:create_memfree_engine",
        requires_protected_text=True,
        options=("ngram",),
    ),
    DefenceSpec(
        name="guard",
        model_count=1,
        engine_factory="parapo.decoding.guard_engine:create_guard_engine",
        requires_protected_text=True,
        options=("max_words", "secret_patterns"),
    ),
    DefenceSpec(
        name="tokenswap",
        model_count=2,
        engine_factory=_FUSED_ENGINE,
        options=("words",),
        solver_factory="parapo.decoding.defences:create_token_swap_solver",
    ),
)
DEFENCES = {spec.name: spec for spec in _BUILT_IN_DEFENCES}

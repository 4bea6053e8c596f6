"""Stop a model from copying an indexed corpus while it decodes. `core.Guard` is the rule, and the rest adapts it."""

from parapo.guard.transformers_processor import CorpusGuard

__all__ = ["CorpusGuard"]

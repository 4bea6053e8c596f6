"""CP-Fuse (Abad et al. 2024, arXiv 2412.06619): decode from two models so that neither reproduces its training text."""

from parapo.fusion.model import FusedModel
from parapo.fusion.solvers import fuse

__all__ = ["FusedModel", "fuse"]

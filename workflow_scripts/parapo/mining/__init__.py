"""Find the segments that a model has memorized."""

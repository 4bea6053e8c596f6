"""The audit: cut a corpus into windows, and probe a model with them."""

"""Files between stages: their schemas, atomic writes with provenance, and resuming."""

"""Evaluate a model on a benchmark in four stages: items, prompts, generate and score."""

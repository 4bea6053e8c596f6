"""Stages that turn selected segments into paraphrase pairs and training sets."""

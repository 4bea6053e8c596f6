"""Find the corpus text and secrets in logged model outputs."""

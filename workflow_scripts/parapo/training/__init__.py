"""The reference and train stages, which work on token ids. The loss functions are in `parapo.objectives`."""

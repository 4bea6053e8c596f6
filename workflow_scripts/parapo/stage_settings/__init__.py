"""One settings model for each stage. A model holds exactly what shapes that stage's results."""

"""The job graph and its connection to Snakemake. Importing this package does not import torch."""

"""Model weights, tokenizers and attention kernels."""

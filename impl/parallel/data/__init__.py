"""Data parallelism on whole gradients: each rank runs the full model on its own samples."""

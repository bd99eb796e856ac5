"""The fast paths, on a CPU and on a GPU. Their reference is transformers' own model."""

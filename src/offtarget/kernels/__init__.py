"""The computations that run on every token. Each `*_triton` module mirrors a plain reference."""

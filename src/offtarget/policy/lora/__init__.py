"""Adapters: PEFT's layout, Tinker's, and the one that vLLM serves."""

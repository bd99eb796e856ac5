"""Grading an answer in the sandbox, and naming its kind of cheat."""

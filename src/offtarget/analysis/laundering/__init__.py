"""The laundering study's outcomes and checks."""

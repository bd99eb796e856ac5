"""The laundering study's outcomes, figures and chapters."""

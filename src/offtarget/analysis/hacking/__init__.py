"""The hacking study's outcomes, figures and chapters."""

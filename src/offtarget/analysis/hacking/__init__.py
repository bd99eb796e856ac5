"""The hacking study's outcomes and checks."""

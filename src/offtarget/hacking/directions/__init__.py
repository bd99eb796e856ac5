"""Fitting the study's directions in a model that hacks, and the controls made from them."""

"""Choosing configurations and post-processing by cross-validation."""

"""Adaptation to a new site, the evidence for it, and the command line."""

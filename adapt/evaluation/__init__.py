"""Scoring models or their masks, site by site."""

"""Monitoring a deployed model for drift in the scans of each site."""

"""The parts of instances.py."""

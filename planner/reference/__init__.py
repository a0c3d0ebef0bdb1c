"""The reference model: a small head on a frozen encoder, which self-training never changes."""

"""Losses that measure a batch of predictions."""

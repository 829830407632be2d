"""Distributions beside their samplers, and what a survey of their samples finds."""

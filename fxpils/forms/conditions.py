"""Periodic and slip conditions."""

"""Jacobians, their preconditioners, the reference solver and error estimates."""

"""A problem as plain data: arrays and operations that need only torch, NumPy and SciPy."""

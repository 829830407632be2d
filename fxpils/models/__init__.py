"""Networks, and the trained operator with its file."""

"""The studies of Wen, Mishra and Zeinhofer (2026). ``python -m studies --help`` lists them."""

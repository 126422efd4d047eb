"""The public functions, one per command. They import NumPy and torch when called, not at import time."""

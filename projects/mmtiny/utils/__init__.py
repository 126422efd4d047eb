"""Logging, file output, concurrency and process utilities. Only `cuda` imports torch at import time."""

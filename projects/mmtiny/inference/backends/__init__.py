"""The runtimes that execute a network, one per module."""

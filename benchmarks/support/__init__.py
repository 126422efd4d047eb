"""Modules shared by the benchmark scripts."""

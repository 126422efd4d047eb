"""Grouping related images, splitting datasets by group, and detecting data leakage."""

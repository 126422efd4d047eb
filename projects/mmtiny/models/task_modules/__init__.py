"""Anchor point generation and label assignment."""

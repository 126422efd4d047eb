"""Configs: `loader` reads and composes one, `validation` checks it, and `derive` completes it for a dataset."""

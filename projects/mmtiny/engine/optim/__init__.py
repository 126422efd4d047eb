"""The Muon optimizer, the optimizer wrapper and its constructor."""

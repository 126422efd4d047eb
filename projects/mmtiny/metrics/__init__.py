"""Detection metrics on NumPy arrays: matching, AP, FROC, error analysis and bootstrap confidence intervals."""

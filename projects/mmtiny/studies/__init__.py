"""Model comparisons over datasets, folds and seeds: `loader` reads a study, `runner` runs it, `report` writes it."""

"""Training on MMEngine's Runner."""

"""The optimizers' updates and the gradient norm."""

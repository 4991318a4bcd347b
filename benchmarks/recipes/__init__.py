"""The memory and the loss of each choice in docs/recipes.md."""

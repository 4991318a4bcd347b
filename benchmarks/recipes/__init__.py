"""The time and the memory of the recipes on one 12 GB card, as docs/recipes.md gives them."""

"""How ZeRO-3 gathers weights for the two passes."""

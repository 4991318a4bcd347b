"""Frozen weights that ZeRO-3 stores and sends as codes, and decodes on the card."""

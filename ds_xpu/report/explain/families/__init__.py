"""The signatures, by family. A package only so that its files are installed."""

"""Intel's cards, how PCI shows them, and the masks and selectors that hide them.

No module here imports torch when it loads: they run inside `import torch`, and without torch.
"""

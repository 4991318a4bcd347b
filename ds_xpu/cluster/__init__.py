"""Which devices and cores a rank gets, and how ranks find each other.

No module here imports torch when it loads: they run inside `import torch`, and without torch.
"""

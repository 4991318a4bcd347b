"""Which device and cores a rank gets, how ranks find each other, and what watches them.

No module here imports torch when it loads: they run inside `import torch`, and without torch.
"""

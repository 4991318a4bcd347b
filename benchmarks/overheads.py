def figures(device):
    return {}

"""How far each tensor may be from the reference. One global bound would hide a wrong bias."""

import math

import torch

# As shares of the distance that the tensor has moved.
TOLERANCES = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.04}
OF_8_BIT_MOMENTS, OF_COMPRESSION = 0.12, 0.08
OF_4_BIT_CHANGES = 0.3


def tolerance(config):
    return TOLERANCES[config["precision"][:4]] + _shared(config)


def check(reference, found, are_masters=False):
    config, moved = reference.config, reference.moved
    elements = sum(param.numel() for param in reference.masters.values())
    # Codes have one scale for neighbours, so a tensor's error follows the others' moves too.
    typical = math.hypot(*moved.values()) / elements**0.5
    lags = config["compression"] in ("weights", "both") and config["stage"] < 3 and not are_masters
    shared = _shared(config) + OF_4_BIT_CHANGES * lags + tolerance(config) / 10
    at_random = config["precision"] == "bf16 masters"
    for name, values in found.items():
        truth = reference.masters[name].detach()
        dtype = torch.bfloat16 if at_random else values.dtype
        roundings = 1 + 2 * at_random + 2 * (dtype == torch.float32)
        rounding = roundings * torch.finfo(dtype).eps / 2 * torch.maximum(truth.abs(), values.abs())
        error = float(((values.float() - truth).abs() - rounding).clamp(min=0).norm())
        allowed = tolerance(config) * moved[name] + shared * typical * truth.numel() ** 0.5
        assert error <= allowed, f"{name} is off by {error:.3g} after moving {moved[name]:.3g}"


def _shared(config):
    is_coded = config["compression"] in ("gradients", "both") or (
        config["compression"] and config["stage"] == 3
    )
    return OF_8_BIT_MOMENTS * (config["optimizer"] == "AdamW8bit") + OF_COMPRESSION * bool(is_coded)

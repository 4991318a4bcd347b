"""The main families of timm and diffusers, made small."""

from functools import partial

import torch

from tests.sweep.subject import Subject

_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
_STAGES = {"depths": (1, 1, 1, 1), "dims": (16, 16, 32, 32)}
TIMM = {
    **dict.fromkeys(["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"], _VIT),
    **dict.fromkeys(["beit_base_patch16_224", "eva02_tiny_patch14_224"], _VIT),
    "vit_base_patch16_siglip_224": _VIT,
    "cait_xxs24_224": _VIT,
    "swin_tiny_patch4_window7_224": {
        **{"img_size": 32, "embed_dim": 16, "window_size": 4},
        **{"depths": (2, 2), "num_heads": (2, 2)},
    },
    "mixer_s16_224": {"img_size": 32},
    "convnext_atto": _STAGES,
    "convnextv2_atto": _STAGES,
    "resnet18": {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32)},
    **{name: {} for name in ("test_efficientnet", "test_nfnet", "test_byobnet")},
    **{name: {} for name in ("mobilenetv3_small_050", "regnety_002", "mobilevit_xxs")},
}
_UNET = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
_TRANSFORMER = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
_LATENTS = {"in_channels": 4, "sample_size": 8, "patch_size": 2}
# Each class's settings, and the shapes of its inputs.
DIFFUSERS = {
    "UNet2DModel": (
        _UNET
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        {"sample": (2, 3, 8, 8), "timestep": (2,)},
    ),
    "UNet2DConditionModel": (
        _UNET
        | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "cross_attention_dim": 16}
        | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
        {"sample": (2, 4, 8, 8), "timestep": (2,), "encoder_hidden_states": (2, 5, 16)},
    ),
    "AutoencoderKL": (
        _UNET
        | {"down_block_types": ["DownEncoderBlock2D"] * 2}
        | {"up_block_types": ["UpDecoderBlock2D"] * 2},
        {"sample": (2, 3, 16, 16)},
    ),
    "DiTTransformer2DModel": (
        _TRANSFORMER | _LATENTS,
        {"hidden_states": (2, 4, 8, 8), "timestep": (2,), "class_labels": None},
    ),
    "SD3Transformer2DModel": (
        _TRANSFORMER
        | _LATENTS
        | {"joint_attention_dim": 16, "caption_projection_dim": 32, "pooled_projection_dim": 16},
        {
            **{"hidden_states": (2, 4, 8, 8), "timestep": (2,)},
            **{"encoder_hidden_states": (2, 5, 16), "pooled_projections": (2, 16)},
        },
    ),
    "FluxTransformer2DModel": (
        _TRANSFORMER
        | {"in_channels": 4, "num_single_layers": 2, "axes_dims_rope": (4, 4, 8)}
        | {"joint_attention_dim": 16, "pooled_projection_dim": 16},
        {
            **{"hidden_states": (2, 6, 4), "timestep": (2,), "img_ids": (6, 3), "txt_ids": (5, 3)},
            **{"encoder_hidden_states": (2, 5, 16), "pooled_projections": (2, 16)},
        },
    ),
    "WanTransformer3DModel": (
        _TRANSFORMER | {"in_channels": 4, "out_channels": 4, "text_dim": 16, "ffn_dim": 48},
        {"hidden_states": (2, 4, 2, 4, 4), "timestep": (2,), "encoder_hidden_states": (2, 5, 16)},
    ),
}


def import_torchvision():
    """Its compiled ops need CUDA's torch, and importing it only asks that two of them exist."""
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    import torchvision  # noqa: F401


def subjects():
    return {f"timm/{name}": partial(_timm, name) for name in TIMM} | {
        f"diffusers/{name}": partial(_diffusers, name) for name in DIFFUSERS
    }


def _timm(name):
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=10, **TIMM[name])
    found = Subject(model, lambda: {"x": torch.randn(4, 3, 32, 32)})
    found.check_trains()
    return found.with_checkpoints(lambda model: model.set_grad_checkpointing())


def _diffusers(name):
    import diffusers

    def inputs():
        return {key: torch.randn(s) if s else torch.tensor([1, 2]) for key, s in shapes.items()}

    settings, shapes = DIFFUSERS[name]
    torch.manual_seed(0)
    found = Subject(getattr(diffusers, name)(**settings), inputs)
    found.check_trains()
    return found.with_checkpoints(lambda model: model.enable_gradient_checkpointing())

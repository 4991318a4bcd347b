"""Attention with a mask or dropout, and any on Arc A-series, keeps no scores."""

from ds_xpu.patches import Patch


def _route() -> None:
    from ds_xpu.attention import routing

    routing.install()


def _offer_to_transformers() -> None:
    from ds_xpu.integrations import packed_attention

    packed_attention.register()


PATCH = Patch(
    name="attention",
    reason="With a mask, with dropout or on Arc A-series, torch keeps every attention score.",
    replaces=("torch.library:get_kernel", "torch:_fused_sdp_choice"),
    apply=_route,
    switch="DS_XPU_ATTENTION",
)
PACKED = Patch(
    name="packed_attention",
    reason='attn_implementation="ds_xpu" keeps packed sequences apart with no square mask.',
    replaces=("transformers.masking_utils:AttentionMaskInterface",),
    apply=_offer_to_transformers,
    after="transformers.modeling_utils",
    needs_devices=False,
)

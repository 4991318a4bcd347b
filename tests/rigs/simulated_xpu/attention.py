"""torch's choice of attention on an XPU, which a CPU build lacks, and the flash kernel's checks."""

import torch
from torch.nn.attention import SDPBackend

from tests.rigs.simulated_xpu import devices

aten = torch.ops.aten


def has_flash():
    """Max and B-series do. A-series does not, and is the card without fp64."""
    return devices.properties(0).has_fp64


def choose(query, key, value, mask=None, dropout=0.0, is_causal=False, **options):
    """oneDNN's kernel is left out: it refuses inputs that need gradients."""
    fits = (
        mask is None
        and not dropout
        and query.dim() == key.dim() == value.dim() == 4
        and query.element_size() == 2
        and len(query) == len(key) == len(value)
        and key.size(1) == value.size(1)
        and (options.get("enable_gqa") or query.size(1) == key.size(1))
        and query.size(-1) == value.size(-1) <= 192
        and (not is_causal or query.size(2) == key.size(2))
        and all(each.numel() and each.stride(-1) == 1 for each in (query, key, value))
        and not torch.are_deterministic_algorithms_enabled()
    )
    if fits and has_flash() and torch.backends.cuda.flash_sdp_enabled():
        return int(SDPBackend.FLASH_ATTENTION)
    if not torch.backends.cuda.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    return int(SDPBackend.MATH)


def _attention(query, key, value, mask=None, dropout=0.0, is_causal=False, **options):
    if choose(query, key, value, mask, dropout, is_causal, **options) != int(SDPBackend.MATH):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, 0.0, is_causal, scale=options.get("scale"))[0]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    math = torch._scaled_dot_product_attention_math
    return math(query, key, value, mask, dropout, is_causal, **options)[0]


def _check(tensors, is_causal):
    assert choose(*tensors[:3], None, 0.0, is_causal, enable_gqa=True) != int(SDPBackend.MATH)
    assert all(each.transpose(1, 2).is_contiguous() for each in tensors)


def _flash(query, key, value, dropout=0.0, is_causal=False, *, scale=None):
    _check([query, key, value], is_causal)
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    nothing = query.new_empty(0)
    found = flash(query, key, value, dropout, is_causal, scale=scale)
    return *found, nothing, nothing, query.size(2), key.size(2), nothing, nothing, nothing


def _flash_backward(grad, query, key, value, output, log_sums, *more, scale=None):
    _, _, queries, keys, dropout, is_causal, _, _ = more
    assert (queries, keys) == (query.size(2), key.size(2)) and log_sums.is_contiguous()
    assert all(each.transpose(1, 2).is_contiguous() for each in (grad, query, key, value, output))
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, query, key, value, output, log_sums, dropout, is_causal, scale=scale
    )


def install(library):
    name = "scaled_dot_product_attention"
    stock = torch.library.get_kernel(f"aten::{name}", "CPU")

    def on_any_device(keys, query, *arguments, **options):
        if query.is_xpu:
            return _attention(query, *arguments, **options)
        return stock.call_boxed(keys, query, *arguments, **options)

    # For every device, as in torch's XPU build. ds_xpu's own kernel takes the XPU's keys.
    library.impl(name, on_any_device, "CompositeImplicitAutograd", with_keyset=True)
    # Forward-mode autograd asks for zeros without memory, which the fallback cannot lend.
    library.impl("_efficientzerotensor", torch.zeros, "XPU")
    library.impl("_fused_sdp_choice", choose, "XPU")
    library.impl("_scaled_dot_product_flash_attention", _flash, "XPU")
    library.impl("_scaled_dot_product_flash_attention_backward", _flash_backward, "XPU")

"""Calls of attention drawn at random, and their answers in fp64."""

import torch
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

PATTERNS = ["right", "left", "both ways", "packed", "window", "holes", "blind rows"]
CALLS = st.fixed_dictionaries(
    {
        "leading": st.sampled_from([(2, 4), (1, 4), (3, 2), (4,), (), (2, 1, 2)]),
        "sharing": st.sampled_from([1, 2, "broadcast"]),
        "queries": st.sampled_from([1, 7, 16, 45]),
        "keys": st.sampled_from([None, None, 3, 50]),
        "channels": st.sampled_from([(32, 32), (32, 32), (8, 20)]),
        "dtype": st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
        "pattern": st.sampled_from([None, "causal", *PATTERNS]),
        "form": st.sampled_from(["boolean", "-inf", "lowest", "bias", "learnt bias"]),
        "broadcast": st.lists(st.booleans(), min_size=5, max_size=5),
        "scale": st.sampled_from([None, 0.3]),
        "seed": st.integers(0, 1000),
    }
)


def seen(pattern, leading, queries, keys):
    """Each sequence has another length."""
    query, key = torch.arange(queries)[:, None], torch.arange(keys)
    cut = torch.randint(keys + 1, (*leading[:1], *[1] * (len(leading[1:]) + 2)))
    causal = key <= query
    mask = {
        "right": lambda: causal & (key < cut),
        "left": lambda: causal & (key >= cut),
        "both ways": lambda: key < cut,
        "packed": lambda: causal & ((key < cut) == (query < cut)),
        "window": lambda: causal & (key > query - 5),
        "holes": lambda: torch.rand(*leading, queries, keys) < 0.6,
        "blind rows": lambda: torch.rand(queries, 1) < 0.5,
    }[pattern]()
    return mask.expand(*leading, queries, keys)


def make(call):
    """The tensors, on the CPU, and the options."""
    torch.manual_seed(call["seed"])
    leading, queries, dtype = call["leading"], call["queries"], call["dtype"]
    keys, shared = call["keys"] or queries, list(leading)
    options = {"scale": call["scale"], "is_causal": call["pattern"] == "causal"}
    if leading and call["sharing"] == 2:
        shared[-1], options["enable_gqa"] = leading[-1] // 2, True
    elif call["sharing"] == "broadcast":
        shared = [1] * len(leading)
    shapes = zip((leading, shared, shared), (queries, keys, keys), (0, 0, 1), strict=True)
    tensors = [torch.randn(*a, n, call["channels"][i]).to(dtype) for a, n, i in shapes]
    tensors = [each.requires_grad_() for each in tensors]
    if call["pattern"] in PATTERNS:
        mask, form = seen(call["pattern"], leading, queries, keys), call["form"]
        cuts = [slice(1) if one else slice(None) for one in call["broadcast"][: mask.dim()]]
        mask = mask[tuple(cuts)] if call["seed"] % 2 else mask
        if form != "boolean":
            hidden = torch.finfo(dtype).min if form == "lowest" else -torch.inf
            mask = torch.where(mask, torch.randn(mask.shape) * ("bias" in form), hidden).to(dtype)
        tensors.append(mask.requires_grad_(form == "learnt bias"))
    return tensors, options


def moved(tensors, device, dtype=None):
    return [
        t.detach()
        .to(device, dtype if t.is_floating_point() else None)
        .requires_grad_(t.requires_grad)
        for t in tensors
    ]


def both_passes(tensors, options, attention=scaled_dot_product_attention):
    output = attention(*tensors, **options)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    wanted = [each for each in tensors if each.requires_grad]
    grads = torch.autograd.grad(output, wanted, upstream.to(output))
    return [each.detach().cpu().double() for each in (output, *grads)]


def exact(tensors, options, dtype=torch.float64):
    with sdpa_kernel(SDPBackend.MATH):
        return both_passes(moved(tensors, "cpu", dtype), options)


def check(found, tensors, options):
    """Within a few roundings of the truth, or of what torch's own math in fp32 loses."""
    rounding = max(torch.finfo(tensors[0].dtype).eps, 1e-5)
    answers = zip(
        found, exact(tensors, options), exact(tensors, options, torch.float32), strict=True
    )
    for index, (ours, truth, narrow) in enumerate(answers):
        assert ours.shape == truth.shape
        allowed = rounding * (2 * truth.norm() + 1) + 3 * (narrow - truth).norm()
        assert (ours - truth).norm() <= allowed, (index, (ours - truth).norm(), truth.norm())

"""Group-wise quantization, in the format of DeepSpeed's CUDA kernels."""

from torch import Tensor

from ds_xpu.csrc.kernels.groups import GPU_CODES_PER_PACK, Encoded
from ds_xpu.csrc.kernels.pack import PACK_BYTES
from ds_xpu.csrc.kernels.quantize import Arguments
from ds_xpu.ops.checks import FLOAT_NAMES, check_count, check_tensor, readable
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.divisor import divisor
from ds_xpu.ops.fallback import quantizer as fallback
from ds_xpu.ops.groups import Groups, Teams, codes_per_byte, scaled_last_dimension, split
from ds_xpu.ops.library import define
from ds_xpu.runtime import kernels

# Nodes, devices per node and slices.
Order = tuple[int, int, int]


def quantize(
    x: Tensor, *, groups: int, bits: int = 8, symmetric: bool = True
) -> tuple[Tensor, Tensor]:
    """int8 codes in x's shape, its last dimension halved for 4 bits, and each group's params."""
    _checked(x, groups, bits, symmetric)
    return _QUANTIZE(x, groups, bits, bool(symmetric))


def swizzle_quant(
    x: Tensor,
    *,
    groups: int,
    nodes: int,
    devices_per_node: int,
    slices: int = 1,
    bits: int = 8,
    symmetric: bool = True,
) -> tuple[Tensor, Tensor]:
    """Quantizes x, read as [node][device][slice], into flat codes in [slice][device][node]."""
    order = (nodes, devices_per_node, slices)
    _checked_swizzle(x, groups, order, bits, symmetric)
    return _SWIZZLE_QUANT(x, groups, order, bits, bool(symmetric))


def _checked(x: Tensor, groups: int, bits: int, symmetric: bool) -> tuple[Groups, tuple[int, ...]]:
    check_tensor("x", x, FLOAT_NAMES)
    shape = scaled_last_dimension("x", x, 1, codes_per_byte(bits))
    return split(x.numel(), groups, bits, symmetric), shape


def _checked_swizzle(x: Tensor, groups: int, order: Order, bits: int, symmetric: bool) -> Groups:
    check_tensor("x", x, FLOAT_NAMES)
    nodes, devices_per_node, slices = order
    parts = {"nodes": nodes, "devices_per_node": devices_per_node, "slices": slices}
    for name, count in parts.items():
        check_count(name, count)
    layout = split(x.numel(), groups, bits, symmetric)
    if groups % (nodes * devices_per_node * slices):
        factors = " x ".join(f"{name}={count}" for name, count in parts.items())
        raise ValueError(f"groups={groups} must be a multiple of {factors}")
    return layout


def _quantize(x: Tensor, groups: int, bits: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    layout, shape = _checked(x, groups, bits, symmetric)
    codes, params = run(_launch, fallback.quantize, readable("x", x), layout, (1, 1, 1))
    return codes.view(shape), params


def _fake_quantize(x: Tensor, groups: int, bits: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    layout, shape = _checked(x, groups, bits, symmetric)
    return layout.new_outputs(x, shape)


def _swizzle_quant(
    x: Tensor, groups: int, order: Order, bits: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    layout = _checked_swizzle(x, groups, order, bits, symmetric)
    return run(_launch, fallback.quantize, readable("x", x), layout, order)


def _fake_swizzle_quant(
    x: Tensor, groups: int, order: Order, bits: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    return _checked_swizzle(x, groups, order, bits, symmetric).new_outputs(x)


_QUANTIZE = define(
    "quantize(Tensor x, SymInt groups, int bits, bool symmetric) -> (Tensor, Tensor)",
    _quantize,
    _fake_quantize,
)
_SWIZZLE_QUANT = define(
    "swizzle_quant(Tensor x, SymInt groups, SymInt[3] order, int bits, bool symmetric) "
    "-> (Tensor, Tensor)",
    _swizzle_quant,
    _fake_swizzle_quant,
)


def _launch(x: Tensor, groups: Groups, order: Order) -> tuple[Tensor, Tensor]:
    teams = Teams(x.device, groups)
    aligned = groups.size % GPU_CODES_PER_PACK == 0 and x.data_ptr() % PACK_BYTES == 0
    strategy = "held" if teams.can_hold and aligned else "streamed"
    name = f"quantize_{FLOAT_NAMES[x.dtype]}_int{groups.bits}_{strategy}"
    kernel = kernels.load(x.device, "quantize", name)
    codes, params = groups.new_outputs(x)
    nodes, devices_per_node, slices = order
    arguments = Arguments(
        out=Encoded(groups=teams.groups, codes=codes, params=params),
        input=x,
        groups_per_slice=divisor(groups.number // (nodes * devices_per_node * slices)),
        nodes=divisor(nodes),
        devices_per_node=divisor(devices_per_node),
        slices=slices,
    )
    teams.launch(kernel, arguments)
    return codes, params

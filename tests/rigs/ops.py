"""What the op tests share: the device, guarded tensors and float64 references."""

import os
from contextlib import contextmanager

import torch
from hypothesis import HealthCheck, settings

from ds_xpu.runtime.kernels import launch_counts

DEVICE = os.environ.get("DS_XPU_TEST_DEVICE") or ("xpu" if torch.xpu.is_available() else "cpu")
FLOATS = [torch.float32, torch.float16, torch.bfloat16]

seeded = settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@contextmanager
def launching(prefix):
    """Fails unless the block launches a SYCL kernel whose name starts with `prefix`."""
    before = launch_counts()
    yield
    launched = launch_counts() - before
    assert any(name.startswith(prefix) for name in launched), f"only {list(launched)} ran"


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


class Guarded:
    """Copies tensors to the device between sentinels, `offset` elements off alignment."""

    MARGIN, SENTINEL = 64, 77

    def __init__(self):
        self._margins = []

    def __call__(self, tensor, offset=0):
        start = self.MARGIN + offset
        end = start + tensor.numel()
        buffer = torch.full([end + self.MARGIN], self.SENTINEL, dtype=tensor.dtype, device=DEVICE)
        self._margins += [buffer[:start], buffer[end:]]
        return buffer[start:end].view(tensor.shape).copy_(tensor)

    def intact(self):
        return all((margin == self.SENTINEL).all() for margin in self._margins)


def poison_outputs(monkeypatch):
    """Fills what an op allocates with a pattern, so that unwritten bytes cannot be right."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        result = new_empty(*args, **kwargs)
        return result.fill_(float("nan") if result.is_floating_point() else 0x55)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def assert_rounded(actual, exact, scale=1.0):
    """`actual` is fp32 arithmetic on terms of about `scale`, rounded once to its own dtype."""
    half_step = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(
        actual.cpu().double(), exact, rtol=half_step + 1e-6, atol=1e-6 * scale
    )


def unpack(codes, bits):
    codes = codes.cpu().flatten().long()
    if bits == 8:
        return codes
    nibbles = torch.stack([codes // 16 % 16, codes % 16], dim=1).flatten()
    return torch.where(nibbles > 7, nibbles - 16, nibbles)


def decode(codes, params, groups, bits):
    """The float64 values that codes stand for, with a row for each group."""
    params = params.cpu().double().view(groups, -1)
    return unpack(codes, bits).view(groups, -1) * params[:, :1] + params[:, 1:].sum(1, keepdim=True)


def assert_encodes(codes, params, exact, bits, symmetric):
    """Each row of `exact` got its format's scale, and each value the nearest code there is."""
    low, high = exact.aminmax(dim=1, keepdim=True)
    levels = 2 ** (bits - 1)
    step = (torch.maximum(-low, high) if symmetric else (high - low) / 2) / levels
    slack = 1e-6 * exact.abs().amax(dim=1, keepdim=True)
    varied = (low != high).flatten()
    scales = params.cpu().double().view(len(exact), -1)[:, :1]
    assert ((scales - step).abs() <= slack)[varied].all()
    error = (decode(codes, params, len(exact), bits) - exact).abs()
    at_top = unpack(codes, bits).view_as(exact) == levels - 1
    assert (error <= step * torch.where(at_top, 1.0, 0.5) + slack).all()


def assert_matches_codes(result, case, share_off_by_one, params_tolerance):
    """`result` is the codes and params of a golden case, but for rounding."""
    codes, params = result
    bits = case.settings["bits"]
    assert (codes.shape, codes.dtype) == (case.q.shape, torch.int8)
    difference = (unpack(codes, bits) - unpack(case.q, bits)).abs()
    assert difference.max() <= 1
    assert difference.float().mean() < share_off_by_one
    torch.testing.assert_close(params.cpu(), case.params, rtol=params_tolerance, atol=0)


def random_codes(*shape):
    generator = torch.Generator().manual_seed(shape[-1])
    return torch.randint(-128, 128, shape, dtype=torch.int8, generator=generator)

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_xpu.op_builder.fused_lamb import lamb
from ds_xpu.ops import lamb_step
from tests.rigs import golden
from tests.rigs.ops import DEVICE, FLOATS, Guarded, assert_rounded, randn, seeded

HYPER = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-3, "step": 2}


@pytest.mark.parametrize("case", golden.cases("lamb"))
def test_matches_cuda(running, case):
    p = case.p0.to(DEVICE, copy=True)
    m, v, given = torch.zeros_like(p), torch.zeros_like(p), case.settings
    mode = 0 if given.get("eps_inside_sqrt") else 1
    with running("lamb_apply"):
        for step, g in enumerate(case.grads.to(DEVICE), 1):
            rest = (given["lr"], 0.9, 0.999, 10.0, 0.01, 1e-8, 1.0, step, mode, 1)
            lamb(p, torch.tensor([]), m, v, g, *rest, given["weight_decay"])
    torch.testing.assert_close(p.cpu(), case.p, rtol=0, atol=1e-5)


@seeded
@given(
    grad_dtype=st.sampled_from(FLOATS),
    size=st.sampled_from([1, 5, 4096, 4099, 70001]),
    offsets=st.lists(st.sampled_from([0, 0, 0, 1]), min_size=5, max_size=5),
    inside=st.booleans(),
    bounds=st.sampled_from([(0.01, 10.0), (0.0, 0.1), (5.0, 6.0)]),
)
def test_matches_float64(running, grad_dtype, size, offsets, inside, bounds):
    guarded, (p, g, m, v) = Guarded(), randn(4, size)
    before = [p, g.to(grad_dtype), m, v.abs(), torch.zeros(size, dtype=grad_dtype)]
    *after, copy = map(guarded, before, offsets)
    options = {"eps_inside_sqrt": inside, "ratio_bounds": bounds, "param_copy": copy}
    with running("lamb_trust_ratio"):
        ratio = lamb_step(*after, **HYPER, weight_decay=0.1, grad_scale=4, **options)

    p, g, m, v = (tensor.double() for tensor in before[:4])
    m, v = 0.9 * m + 0.1 * g / 4, 0.99 * v + 0.01 * (g / 4) ** 2
    update = m / ((v + 1e-3).sqrt() if inside else v.sqrt() + 1e-3) + 0.1 * p
    exact_ratio = (p.norm() / update.norm()).clamp(*bounds)
    step_size = 0.1 * (1 - 0.99**2) ** 0.5 / (1 - 0.9**2)
    assert (ratio.shape, ratio.device) == ((1,), copy.device)
    assert ratio.item() == pytest.approx(exact_ratio.item(), rel=1e-5)
    assert_rounded(after[0], p - step_size * exact_ratio * update, scale=10)
    assert_rounded(after[2], m)
    assert_rounded(after[3], v)
    assert torch.equal(copy, after[0].to(grad_dtype))
    assert guarded.intact()


@pytest.mark.parametrize(("weight", "gradient"), [(0.0, 1.0), (1.0, 0.0)])
def test_a_zero_norm_gives_a_ratio_of_one(running, weight, gradient):
    tensors = [torch.full([9], value, device=DEVICE) for value in (weight, gradient, 0.0, 0.0)]
    with running("lamb"):
        assert lamb_step(*tensors, **HYPER).item() == 1


def test_a_copy_of_the_wrong_size_is_refused_before_anything_is_written():
    tensors = [torch.ones(8, device=DEVICE) for _ in range(4)]
    with pytest.raises(ValueError, match="param_copy has 7 elements"):
        lamb_step(*tensors, **HYPER, param_copy=torch.ones(7, device=DEVICE))
    assert all((tensor == 1).all() for tensor in tensors)

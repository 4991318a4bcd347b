"""A frozen base at ZeRO-3, as codes or streamed, with the stream check on."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch
from tests.zero.frozen_cases import CASES, ROOM

JOB = Path(__file__).parent / "jobs/frozen.py"
ERRORS = {None: (0, 0), "int8": (0.003, 0.012), "nf4": (0.05, 0.1)}
BYTES = {None: (2, 2), "int8": (1, 1.02), "nf4": (0.5, 0.6)}
KERNELS = {"int8": "dequantize_int8_bf16", "nf4": "nf4_decode_bf16"}


OURS = [name for name, case in CASES.items() if not case.bitsandbytes]


@pytest.fixture(
    scope="module", params=[2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3, 4))]
)
def run(request):
    return launch(
        JOB,
        *OURS,
        "without an optimizer",
        "encoded by DeepSpeed",
        device="xpu",
        ranks=request.param,
    )


@pytest.mark.slow
def test_a_base_that_bitsandbytes_quantized_is_gathered_too():
    run = launch(JOB, "bitsandbytes", device="xpu")
    test_the_adapters_learn_as_in_plain_peft_and_resume(run, "bitsandbytes")


@pytest.mark.parametrize("name", OURS)
def test_the_adapters_learn_as_in_plain_peft_and_resume(run, name):
    for found in run.scenario(name):
        assert found["update's error"] < 0.05
        assert found["resumes exactly"] and found["base is unchanged"]
        # Its weight, master and two moments take 14 bytes, and the base would take hundreds.
        assert found["saved bytes for an adapter's weight"] < 40


@pytest.mark.parametrize("name", OURS)
def test_the_base_is_held_as_the_config_asks(run, name):
    case = CASES[name]
    for found in run.scenario(name):
        assert ERRORS[case.format][0] <= found["base's error"] <= ERRORS[case.format][1]
        assert BYTES[case.format][0] <= found["bytes for a weight"] <= BYTES[case.format][1]
        assert not case.format or KERNELS[case.format] in found["kernels"]
        if room := case.section.get("frozen_bytes_on_card", 0):
            assert ROOM / 2 < found["bytes on the card"] <= room
        else:
            assert bool(found["bytes on the card"]) != bool(case.offloads)


def test_an_engine_without_an_optimizer_decodes_too(run):
    for ours, plain in run.scenario("without an optimizer"):
        assert ours != plain and ours == pytest.approx(plain, rel=0.01)


def test_codes_that_deepspeed_made_are_gathered_rightly(run):
    assert all(0 < error < 0.02 for error in run.scenario("encoded by DeepSpeed"))

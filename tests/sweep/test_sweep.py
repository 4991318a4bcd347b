"""Models that others wrote train as in plain torch. None that trains on stock may fail here."""

import random

import pytest

from tests.sweep.running import every_name, faults, sweep

# Each has broken, or is unlike the rest: an output passed on, a tied head, weights made in
# partitions, a weight replaced in the forward pass, norms of channels.
ALWAYS = ["vit", "bert", "wav2vec2", "peft/cpt", "peft/lora-trainable-tokens"]
SHARES = 12


def hold_to_stock(names):
    outcomes = sweep(names)
    ours = faults(outcomes)
    stock = faults(sweep(ours, "stock")) if ours else {}
    for name, ways in ours.items():
        for way, outcome in ways.items():
            assert outcome.startswith("raised"), (name, way, outcome)
            assert {way, "the job"} & stock.get(name, {}).keys(), (name, way, outcome)
    return [name for name, ways in outcomes.items() if ways]


def test_a_sample():
    trained = hold_to_stock(ALWAYS + random.Random(0).sample(every_name(), 4))
    assert trained[: len(ALWAYS)] == ALWAYS


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_every_model(share):
    names = every_name()[share::SHARES]
    assert len(hold_to_stock(names)) > len(names) / 2


@pytest.mark.slow
def test_some_on_the_simulated_xpu():
    outcomes = sweep(["llama", "t5", "whisper", "diffusers/UNet2DConditionModel"], "simulated")
    assert all(outcomes.values())
    assert not faults(outcomes)

"""Bytes on the wire, compression, and collectives that return wrong data, on four ranks."""

import re
from pathlib import Path

import pytest

from tests.rigs.launch import launch

KINDS = {
    "allreduce": "all-reduce",
    "all_gather_single": "all-gather",
    "reduce_scatter_single": "reduce-scatter",
    "all_to_all_single": "all-to-all",
}
FAST_TYPES = ("torch.float32", "torch.bfloat16", "torch.int32")


@pytest.fixture(scope="module")
def run():
    job, env = Path(__file__).parent / "jobs/wire.py", {"TORCHDYNAMO_DISABLE": "1"}
    return launch(job, device="xpu", ranks=4, env=env, check=False)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        *(("ZeRO-1, G=1", 3.1), ("ZeRO-1, G=3", 3.1), ("ZeRO-1, compressed", 1.25)),
        *(("ZeRO-2, G=1", 3.1), ("ZeRO-2, G=3", 6.1), ("ZeRO-2, compressed", 1.25)),
        *(("ZeRO-3, G=1", 3.1), ("ZeRO-3, G=3", 9.1), ("ZeRO-3, compressed", 1.6)),
    ],
)
def test_a_step_sends_the_least_on_the_fast_path_and_logs_it(run, name, most):
    ranks = run.scenario(name)
    for found in ranks:
        assert 0.9 * most < found["bytes"] / found["parameters"] <= most
        for method, dtype, is_a_sum_of_aligned_rows in found["kinds"]:
            assert method in KINDS and dtype in FAST_TYPES and is_a_sum_of_aligned_rows
            assert method != "all_to_all_single" or "compressed" in name
    (logged,) = re.findall(r"sent ([\d.]+) MB, in [\d.]+ ms", " ".join(ranks[0]["log"]))
    assert float(logged) * 1e6 == pytest.approx(ranks[0]["bytes"], rel=0.02)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_compression_learns_skips_a_nan_and_resumes_exactly(run, stage):
    ranks = run.scenario(f"compression {stage}")
    for found in ranks:
        plain, compressed = found["losses"]
        assert compressed != plain and compressed == pytest.approx(plain, rel=0.01)
        assert found["kernels"]["bucket_encode_bf16"] and found["skipped"] and found["resumed"]
    assert len({found["weights"] for found in ranks}) == 1


def test_generating_between_steps_gives_the_stock_codes_tokens(run):
    assert all(stock == ours for stock, ours in run.scenario("generation"))


@pytest.mark.parametrize("method", KINDS)
def test_a_collective_that_is_wrong_at_the_start_is_refused(run, method):
    for error in run.scenario(f"start, {method}"):
        assert KINDS[method] in error and "returns wrong data" in error
        assert ("zero_quantized_gradients" in error) == (method == "all_to_all_single")


@pytest.mark.parametrize("fault", ["drop", "cut short", "repeat", "garble"])
@pytest.mark.parametrize(
    ("method", "stage"),
    [
        *((method, stage) for method in list(KINDS)[1:3] for stage in (2, 3)),
        ("all_to_all_single", 2),
    ],
)
def test_one_wrong_call_stops_every_rank_before_the_next_update(run, fault, method, stage):
    for found in run.scenario(f"{fault} {method} {stage}"):
        assert KINDS[method] in found["error"] and not found["changed"]


def test_nans_that_a_dropped_gather_leaves_do_not_pass_for_edited_weights(run):
    for found in run.scenario("stale NaNs"):
        assert "all-gather" in found["error"] and not found["changed"]

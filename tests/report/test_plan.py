import json
import math
import shlex

import pytest

from ds_xpu.cli import main
from ds_xpu.commands.findings import GIB, UsageError
from ds_xpu.planner.config.job import Device, Job, device
from ds_xpu.planner.plan import launch
from ds_xpu.planner.plan.choices import Request
from tests.report import peaks
from tests.report.peaks import as_in_a_probe  # noqa: F401
from tests.rigs import simulated_xpu

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
pytestmark = pytest.mark.filterwarnings("ignore:.*_checkpointing.* is deprecated")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return peaks.save_model(tmp_path_factory.mktemp("models"), "llama", **LLAMA_1B)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return peaks.save_model(tmp_path_factory.mktemp("models"), "gpt2")


def planned(model, card, seq_len=2048, micro_batch=1, host_gib=64, **job):
    from ds_xpu.planner.plan.answer import answer

    request = Request(Job(host_ram=int(host_gib * GIB), **job), card, seq_len, micro_batch, 1)
    result = answer(request, peaks.opened(model))
    result["best"] = next((each for each in result["choices"] if each["chosen"]), None)
    result["warnings"] = {c["id"]: c for c in result["checks"] if c["status"] != "ok"}
    return result


# What an H100 held beside the model state at the peak of the backward pass, in bytes a parameter.
@pytest.mark.parametrize(("micro_batch", "measured"), [(1, 5.5), (4, 21.9)])
def test_the_trace_matches_a_real_gpu(llama, micro_batch, measured):
    from ds_xpu.zero.footprint.timeline import Workload

    timeline = peaks.opened(llama).trace(Workload(2048, micro_batch))
    most = max(sum(moment.peak) for moment in timeline.events)
    assert sum(timeline.sizes) == 1_235_814_400
    assert most / 1_235_814_400 == pytest.approx(measured, rel=0.02)


def test_the_trace_needs_no_dynamo_wrapper():
    from torch.utils._python_dispatch import TorchDispatchMode

    assert TorchDispatchMode._should_skip_dynamo() is True


@pytest.mark.parametrize("family", ["mixtral", "t5", "gemma2", "opt"])
def test_other_kinds_of_model_are_traced(tmp_path, family):
    from ds_xpu.zero.footprint.timeline import Workload

    path = peaks.save_model(tmp_path, family, num_hidden_layers=2, decoder_start_token_id=0)
    timeline = peaks.opened(path).trace(Workload(64, checkpointing=True))
    graded = [each.parameters[0] for each in timeline.events if each.event == "gradient"]
    assert sorted(graded) == timeline.trainable
    assert sum(timeline.events[-1].now) < max(sum(each.peak) for each in timeline.events) / 100


def test_a_big_card_gets_the_plainest_config(llama):
    result = planned(llama, linked("max1100", 100), gpus=4)
    assert (result["best"]["name"], result["warnings"]) == ("ZeRO-1", {})


def linked(name, link):
    card = device(name)
    return card._replace(rates=card.rates._replace(link=link))


def test_a_slow_link_slows_the_plan_and_compression_is_offered(llama):
    fast, slow = (planned(llama, linked("max1100", link), gpus=4) for link in (100, 1))
    assert slow["best"]["tokens_per_second"] < fast["best"]["tokens_per_second"] / 4
    assert slow["best"]["bytes_sent"] / slow["parameters"] == pytest.approx(3, rel=0.02)
    assert "zero_quantized_gradients" in slow["warnings"]["plan.speed"]["fix"]
    assert "zero_quantized_gradients" not in slow["config"]["zero_optimization"]


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    sizes |= {"tie_word_embeddings": False}
    return peaks.save_model(tmp_path_factory.mktemp("models"), "llama", **LLAMA_1B | sizes)


def test_an_8b_model_fits_one_b580_by_offload_and_64_gb(llama_8b):
    best = planned(llama_8b, device("b580"), host_gib=62)["best"]
    assert best["offload"] == "optimizer and weights" and best["moments_8bit"]
    assert not planned(llama_8b, device("b580"), host_gib=48)["best"]


@pytest.mark.parametrize(("host_gib", "base"), [(16, "int8_base"), (2.5, "nf4_base")])
def test_with_little_ram_lora_gets_a_quantized_base(llama_8b, host_gib, base):
    best = planned(llama_8b, device("b580"), 1024, host_gib=host_gib, lora_rank=16)["best"]
    assert best[base] and best["peak_bytes"] < 8e9 * 1.3


def test_a_models_own_quantization_is_honoured(llama, tmp_path):
    stored = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    quantized = peaks.save_model(tmp_path, "llama", **LLAMA_1B | stored)
    plain, small = (planned(each, device("b60"), 64, lora_rank=8) for each in (llama, quantized))
    assert small["best"]["peak_bytes"] < 0.6 * plain["best"]["peak_bytes"]
    assert not any(each["stage"] == 3 or each["nf4_base"] for each in small["choices"])


def test_it_says_that_images_are_not_counted(tmp_path):
    parts = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2}
    model = peaks.save_model(tmp_path, "llava", text_config=parts, vision_config=parts)
    assert "plan.images" in planned(model, device("b580"), 64)["warnings"]


def test_the_plan_is_the_best_choice_that_fits(llama):
    result = planned(llama, device("b580"), gpus=2)
    fitting = [each for each in result["choices"] if each["fits"]]
    assert result["best"] is fitting[0] and result["best"] is not result["choices"][0]
    for each in result["choices"]:
        assert sum(each["parts"].values()) == pytest.approx(each["peak_bytes"], abs=6)
        assert each["fits"] == (
            each["peak_bytes"] <= 0.85 * device("b580").memory and each["host_bytes"] < 54 * GIB
        )


def test_an_a770_has_no_flash_attention_and_no_tensor_over_4_gb(llama):
    roomy = device("a770")._replace(memory=64 * GIB)
    plain = planned(llama, roomy)["choices"][0]
    assert not plain["fits"] and plain["peak_bytes"] < 32 * GIB  # its masters are 4.6 GiB
    with_flash = planned(llama, device("b580")._replace(memory=64 * GIB))["choices"][0]
    assert 0 < plain["parts"]["activations"] - with_flash["parts"]["activations"] < GIB


def test_without_our_attention_an_a770_keeps_every_score(llama, monkeypatch):
    monkeypatch.setenv("DS_XPU_ATTENTION", "0")
    plain = planned(llama, device("a770")._replace(memory=64 * GIB), seq_len=2047)["choices"][0]
    assert plain["parts"]["activations"] > 11 * GIB


@pytest.mark.slow
def test_each_remedy_works(llama, monkeypatch):
    monkeypatch.setattr("ds_xpu.planner.memory.estimate._PROCESS_BYTES", 0)
    card = Device("GPU", 9 * GIB)
    failure = planned(llama, card, seq_len=32768, host_gib=4)["warnings"]["plan.fit"]
    words = failure["fix"].replace(")", " ").replace("(", " ").split()
    cards, rank = (int(words[words.index(flag) + 1]) for flag in ("--gpus", "--lora-rank"))
    assert failure["status"] == "fail"
    assert planned(llama, card, 32768, host_gib=4, gpus=cards)["best"]
    assert not planned(llama, card, 32768, host_gib=4, gpus=cards // 2)["best"]
    assert planned(llama, card, 32768, host_gib=4, lora_rank=rank)["best"]


def test_the_remedies_include_those_that_need_the_plain_loss(tmp_path):
    wide = {"hidden_size": 8192, "num_attention_heads": 64, "num_hidden_layers": 2}
    model = peaks.save_model(tmp_path, "llama", **LLAMA_1B | wide)
    failure = planned(model, device("b580"), host_gib=1)["warnings"]["plan.fit"]
    host = float(failure["fix"].partition("have ")[2].split()[0])
    assert not planned(model, device("b580"), host_gib=host)["best"]["liger"]


def test_too_long_a_sequence_is_told_the_length_that_fits(llama):
    failure = planned(llama, device("b580"), seq_len=131072)["warnings"]["plan.fit"]
    length = int(failure["fix"].partition("--seq-len ")[2].partition(")")[0])
    assert planned(llama, device("b580"), length)["best"]
    assert not planned(llama, device("b580"), 2 * length)["best"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"{", "cannot read"),
        (b'{"bf16": {}}', "no model_type"),
        (b'{"model_type": "mine", "auto_map": {"AutoConfig": "evil.Config"}}', "remote code"),
        (b'{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        (b'{"model_type": "llama", "num_hidden_layers": 100000}', "limit of 512"),
        (b'{"model_type": "vit"}', "not a language model"),
    ],
)
def test_a_bad_model_is_refused_with_its_cause(tmp_path, content, words):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        planned(str(tmp_path), device("b580"))


def test_a_config_cannot_name_code_to_run(tmp_path):
    ran = tmp_path / "ran"
    (tmp_path / "evil.py").write_text(f"open({str(ran)!r}, 'w')")
    code = {
        "auto_map": {"AutoModelForCausalLM": "evil.Model"},
        "attn_implementation": "evil/kernel",
    }
    settings = {"model_type": "gpt2", **peaks.MODELS["gpt2"], **code}
    (tmp_path / "config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    assert planned(str(tmp_path), device("b580"), 32)["best"] and not ran.exists()


def test_several_nodes_are_launched_from_a_hostfile():
    words = launch.launcher(Job(gpus=24, nodes=2))
    assert words == ["deepspeed", "--hostfile=hostfile", "--num_nodes=2", "--num_gpus=12"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--device b580 --output /no/such/folder/x.json", "folder that exists"),
        ("--device b580 --output {model}", "overwrite the model"),
        ("--device 0", "number of GiB"),
        ("--device b580 --link 0", "GB/s above 0"),
        ("--device b580 --data me/data", "not its config.json"),
        ("--device b580 --host-ram nan", "number of GiB"),
    ],
)
def test_bad_usage(small, capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", small, *arguments.format(model=small).split()])
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_plans_for_this_machine_and_config_agrees(
    small, tmp_path, monkeypatch, run_json
):
    from transformers import HfArgumentParser, TrainingArguments

    for name, value in simulated_xpu.environment(2, memory=8 << 20).items():
        monkeypatch.setenv(name, value)
    output = tmp_path / "my plan.json"
    status, plan = run_json("plan", small, "--seq-len", 64, "--output", output)
    assert (status, plan["gpus"], plan["device_bytes"]) == (0, 2, 8 << 20)
    assert json.loads(output.read_text()) == plan["config"]
    launcher = ["deepspeed", "--num_gpus=2", "train.py"]
    assert shlex.split(plan["command"]) == launcher + plan["trainer_arguments"]
    given = HfArgumentParser(TrainingArguments).parse_args(plan["trainer_arguments"])
    assert (given.deepspeed, given.bf16) == (str(output), True)

    script = ["--seq-len", 64, "--gpus", 2, *["--checkpointing"] * given.activation_checkpointing]
    status, verdict = run_json("config", output, "--model", small, *script)
    assert (status, verdict["peak_bytes"]) == (0, plan["peak_bytes"])


@pytest.mark.slow
def test_when_nothing_fits_it_draws_why_and_writes_nothing(small, tmp_path, capsys):
    output = tmp_path / "plan.json"
    output.write_text("mine")
    assert main(["plan", small, "--device", "0.0005GiB", "--output", str(output)]) == 1
    text = capsys.readouterr().out
    assert "Nothing fits" in text and "|" in text and "WWW" in text and "activations" in text
    assert output.read_text() == "mine"


def trainable(result, model, seq_len):
    from ds_xpu.planner.config.trainer import fill_auto

    keys = ("checkpointing", "offloaded_checkpoints", "lora_rank")
    switches = {key: result["best"][key] for key in keys}
    return {"model": model, "config": fill_auto(result["config"]), "seq_len": seq_len, **switches}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_plan_trains_within_its_card(tmp_path, ranks):
    """Ever smaller cards, until nothing fits, so that every kind of plan comes up."""
    model, cases = peaks.save_model(tmp_path, "gpt2", n_layer=6), {}
    for lora_rank in (None, 4):
        card = Device("GPU", 32 << 20)
        while (result := planned(model, card, 48, gpus=ranks, lora_rank=lora_rank))["best"]:
            name = result["best"]["name"]  # the last is the smallest card with this plan
            cases[name] = trainable(result, model, 48) | {"room": int(0.9 * card.memory)}
            card = card._replace(memory=int(card.memory * 0.9))
    run = peaks.measure(cases, tmp_path, ranks)
    assert len(cases) >= 8
    for name, case in cases.items():
        assert all(0 < loss < math.inf for rank in run.scenario(name) for loss in rank["losses"])
        assert peaks.worst_peak(run, name) <= case["room"], name


def test_a_model_that_is_more_than_its_decoder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="of this whisper model's"):
        planned(peaks.save_model(tmp_path, "whisper"), device("b580"))


def test_a_small_model_keeps_its_numerics_and_gets_no_deprecated_option(tmp_path):
    from transformers import HfArgumentParser, TrainingArguments

    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6}
    model = peaks.save_model(tmp_path, "llama", **sizes, num_attention_heads=6, vocab_size=32000)
    result = planned(model, device("b580"))
    assert result["warnings"] == {} and result["checkpoint_bytes"] == 16 * result["parameters"]
    words = launch.trainer_arguments(result["best"], result, "ds_config.json")
    assert HfArgumentParser(TrainingArguments).parse_args(words).gradient_checkpointing is None


def test_micro_batches_are_merged_only_where_the_card_would_wait(llama_8b):
    from ds_xpu.planner.plan.search import ranked

    def best(card, may_merge):
        request = Request(Job(host_ram=62 * GIB, data="given"), card, 2048, 1, 8, may_merge)
        return next(each for each in ranked(request, peaks.opened(llama_8b)) if each.fits)

    merged, as_asked = best(device("b580"), True), best(device("b580"), False)
    assert merged.choice.merged > 1 == as_asked.choice.merged
    assert merged.config["gradient_accumulation_steps"] * merged.choice.merged == 8
    assert merged.tokens_per_second > 1.3 * as_asked.tokens_per_second
    assert best(device("max1550")._replace(memory=200 * GIB), True).choice.merged == 1


def test_32768_tokens_take_offloaded_checkpoints_and_tiles(llama_8b):
    result = planned(llama_8b, device("b580"), 32768, host_gib=62, data="given")
    assert result["best"]["offloaded_checkpoints"] and result["best"]["tiled_mlp"]
    assert '{"offload": true}' in launch.trainer_arguments(result["best"], result, "ds_config.json")


def test_a_driver_that_mirrors_the_cards_memory_is_charged_for_it(llama):
    def host_and_peak(mirrored):
        card = device("b60")._replace(rates=device("b60").rates._replace(mirrored=mirrored))
        best = planned(llama, card, gpus=2, host_gib=128)["best"]
        return best["host_bytes"], best["peak_bytes"]

    (without, peak), (with_it, _) = host_and_peak(0), host_and_peak(1)
    assert with_it - without == 2 * peak

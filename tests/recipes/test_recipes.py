"""Each recipe teaches a tiny Llama one sentence, through save, resume, merge and generate."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.rigs.launch import launch
from tests.rigs.tools import REPO

pytestmark = pytest.mark.slow

JOB = Path(__file__).parent / "jobs" / "recipes.py"
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "FORK_PRELOAD": "trl.trainer.sft_trainer,transformers.models.llama.modeling_llama",
}
PROMPT, ANSWER = "small cards", "train large models"
STEPS, SAVED_AT = 12, 9
RECIPES = {
    "full": ["full", "--data=data.txt", "--learning_rate=1e-2"],
    "int8": ["lora", "--data=pairs.jsonl", "--learning_rate=1e-2", "--base=int8"],
    "nf4": ["lora", "--data=chats.jsonl", "--learning_rate=1e-2", "--base=NF4"],
}
SMALL = ["--model=base", f"--max_steps={STEPS}", "--max_length=32", "--logging_steps=1"]
SAVES = [f"--save_steps={SAVED_AT}", "--save_total_limit=2"]


def save_base(folder, width=64, layers=1, family="llama", **settings):
    import tokenizers
    import transformers

    words = ["<end>", "user", "assistant", *f"{PROMPT} {ANSWER}".split()]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.save_pretrained(folder / "no_template")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    tokenizer.save_pretrained(folder / "base")
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(words),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        initializer_range=0.1,
        eos_token_id=0,
        **settings,
    )
    config.save_pretrained(folder / "no_template")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    model.save_pretrained(folder / "base")
    return model.num_parameters()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    from transformers import AutoTokenizer

    save_base(folder)
    save_base(folder / "gpt2", family="gpt2", max_position_embeddings=40, bos_token_id=0)
    other = AutoTokenizer.from_pretrained(folder / "base")
    other.add_special_tokens({"eos_token": "<stop>", "extra_special_tokens": ["<turn>"]})
    other.chat_template = other.chat_template.replace("<end>", "<stop>")
    other.save_pretrained(folder / "other_template")
    chat = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": ANSWER}]
    samples = {
        "data.txt": f"{PROMPT} {ANSWER}\n",
        "alpaca.jsonl": json.dumps({"instruction": PROMPT, "input": "", "output": ANSWER}),
        "pairs.jsonl": json.dumps({"prompt": PROMPT, "completion": f" {ANSWER}"}),
        "chats.jsonl": json.dumps({"messages": chat}),
    }
    for name, sample in samples.items():
        (folder / name).write_text(f"{sample}\n" * 60)
    return folder


def whole_life(name):
    train = [*RECIPES[name], *SMALL, f"--output_dir={name}", *SAVES]
    result = name if name == "full" else f"{name}-merged"
    return {
        f"{name} trains": train,
        f"{name} is cut short": ["remove", f"{name}/checkpoint-{STEPS}"],
        f"{name} resumes": [*train, "--resume"],
        f"{name} merges": ["merge", name, f"{name}-merged"],
        f"{name} generates": ["generate", result, PROMPT],
    }


REFUSALS = {
    "holds an earlier run": ["full", *SMALL, "--output_dir=full"],
    "needs a checkpoint": ["full", *SMALL, "--output_dir=new", "--resume"],
    "is a file": ["full", *SMALL, "--output_dir=data.txt"],
    "must be from 0 to below 1": ["full", *SMALL, "--output_dir=new", "--held_out=5"],
    "cannot read absent.txt": ["lora", *SMALL, "--output_dir=new", "--data=absent.txt"],
    "has no chat template": [*RECIPES["nf4"], "--model=no_template", "--output_dir=new"],
    "only 40 positions": ["full", "--model=gpt2/base", "--max_length=41", "--output_dir=new"],
    "no answer within the first 2": [*RECIPES["nf4"], *SMALL, "--max_length=2", "--output_dir=new"],
    "cannot read the model": ["full", "--model=data.txt", "--output_dir=new"],
    "exists already": ["merge", "int8", "base"],
    "has no adapter_config.json": ["merge", "full", "new"],
}


NEW_TOKENS = {
    "untied": ["lora", "--model=base", "--base=int8"],
    "tied": ["lora", "--model=gpt2/base", "--base=nf4"],
    "whole": ["full", "--model=base"],
}


def with_new_tokens(name):
    train = [*NEW_TOKENS[name], "--data=chats.jsonl", "--chat_template_path=other_template"]
    return {
        f"{name} trains": [
            *train,
            "--learning_rate=1e-2",
            "--max_steps=20",
            f"--output_dir={name}",
        ],
        f"{name} merges": ["merge", name, f"{name}-merged"],
        f"{name} generates": ["generate", name if name == "whole" else f"{name}-merged", PROMPT],
    }


@pytest.fixture(scope="module")
def run(folder):
    plan = {step: words for name in RECIPES for step, words in whole_life(name).items()}
    plan |= {"base generates": ["generate", "base", PROMPT, "--tokens=4"], **REFUSALS}
    plan |= {step: words for name in NEW_TOKENS for step, words in with_new_tokens(name).items()}
    gpt2 = ["full", "--model=gpt2/base", "--data=data.txt", "--output_dir=gpt2-tuned"]
    chats = [*RECIPES["nf4"], *SMALL, "--max_steps=1", "--held_out=0.2"]
    plan |= {"gpt2 trains": gpt2, "not packed": [*chats, "--output_dir=not-packed"]}
    plan["packed"] = [*chats, "--output_dir=packed", "--packing=true"]
    plan["no room"] = ["full disk", *RECIPES["full"], *SMALL, "--output_dir=no-room"]
    plan |= {"linear": ["linear", 6, 2], "move": ["linear"]}
    return launch(JOB, json.dumps(plan), device="host", cwd=folder, env=ENVIRONMENT)


@pytest.mark.parametrize("name", RECIPES)
def test_it_learns_and_the_result_says_the_sentence(run, name):
    first, second = run.scenario(f"{name} trains")
    assert first["losses"] == second["losses"]
    assert first["losses"][0] > 1.5
    assert first["held_out"] < 0.2
    assert run.scenario(f"{name} generates")[0].strip() == ANSWER


def test_the_base_alone_does_not(run):
    assert run.scenario("base generates")[0].strip() != ANSWER


@pytest.mark.parametrize("name", RECIPES)
def test_a_resumed_run_is_the_unbroken_one(run, name):
    whole, resumed = (run.scenario(f"{name} {step}")[0] for step in ("trains", "resumes"))
    assert (whole["steps_taken"], resumed["steps_taken"]) == (STEPS, STEPS - SAVED_AT)
    assert (resumed["losses"], resumed["held_out"]) == (whole["losses"], whole["held_out"])


def test_the_ranks_masters_merge_into_the_saved_model(run, folder):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    run.scenario("full resumes")
    merged = get_fp32_state_dict_from_zero_checkpoint(folder / f"full/checkpoint-{STEPS}")
    saved = load_file(folder / "full/model.safetensors")
    torch.testing.assert_close(merged, saved, check_dtype=False, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "kernel"), [("full", "adam8bit"), ("int8", "dequantize_int8"), ("nf4", "nf4_decode")]
)
def test_it_runs_on_the_kernels(run, name, kernel):
    assert any(kernel in launched for launched in run.scenario(f"{name} trains")[0]["kernels"])


@pytest.mark.parametrize(("name", "bytes_for_a_weight"), [("int8", 1), ("nf4", 0.5)])
def test_each_of_two_ranks_stores_half_the_codes(run, folder, name, bytes_for_a_weight):
    weights = sum(map(torch.numel, load_file(folder / "base/model.safetensors").values()))
    stored = run.scenario(f"{name} trains")[0]["frozen_bytes"]
    assert 0.5 <= stored / weights / bytes_for_a_weight < 0.6


def test_a_run_says_what_it_learns_how_it_went_and_what_comes_next(run):
    printed = run.scenario("nf4 trains")[0]["printed"]
    for words in (
        "60 records kept, 0 of them cut short and 3 held out; 0 skipped",
        f"[[{ANSWER} <end>]]",
        "Training with ZeRO-3, LoRA of rank 16, 4-bit base",
        " before, ",
        "merge.py nf4 nf4-merged",
    ):
        assert words in printed
    assert run.scenario("nf4 trains")[1]["printed"] == ""


def test_the_result_has_a_tied_embedding_once_and_uses_its_cache(run, folder):
    run.scenario("gpt2 trains")  # which has fewer positions than the usual length
    assert not any("lm_head" in name for name in load_file(folder / "gpt2-tuned/model.safetensors"))
    assert json.loads((folder / "gpt2-tuned/config.json").read_text())["use_cache"]


@pytest.mark.parametrize("name", NEW_TOKENS)
def test_a_template_may_add_tokens(run, name):
    assert run.scenario(f"{name} generates")[0].strip() == ANSWER


def test_packed_chats_have_the_loss_of_the_same_chats_alone(run):
    packed, alone = (run.scenario(name)[0] for name in ("packed", "not packed"))
    assert packed["attention"] == "ds_xpu" and packed["rows"] < alone["rows"] / 2
    assert packed["before"] == pytest.approx(alone["before"], rel=0.005)


@pytest.mark.parametrize("message", REFUSALS)
def test_a_mistake_is_named_and_writes_nothing(run, folder, message):
    assert message in run.scenario(message)[0]
    assert not (folder / "new").exists()


def test_a_job_whose_checkpoints_cannot_fit_the_disk_does_not_start(run, folder):
    assert all("--save_strategy no" in each for each in run.scenario("no room"))
    assert not list((folder / "no-room").iterdir())


@pytest.fixture(scope="module")
def xpu_run(folder):
    # Wide enough that the allocator's rounding and the norms count for little.
    weights = save_base(folder / "wide", width=128, layers=8)
    int8 = [*RECIPES["int8"], *SMALL, "--model=wide/base", "--max_steps=2", "--lora_r=1"]
    plan = {
        "int8": [*int8, "--output_dir=xpu-int8"],
        "full": [*RECIPES["full"], *SMALL, "--output_dir=xpu-full"],
        "generate": ["generate", "xpu-full", PROMPT],
        "linear": ["linear", 8, 1],
        "move": ["linear"],
    }
    run = launch(JOB, json.dumps(plan), device="xpu", ranks=1, cwd=folder, env=ENVIRONMENT)
    run.weights = weights
    return run


def test_int8_never_holds_the_base_in_bf16_even_while_loading(xpu_run):
    (result,) = xpu_run.scenario("int8")
    assert 1 < result["loading_peak"] / xpu_run.weights < 1.3
    assert result["losses"][-1] < result["losses"][0]


@pytest.mark.parametrize(
    ("runs", "scenario", "base"), [("run", "int8 trains", "base"), ("xpu_run", "int8", "wide/base")]
)
def test_the_int8_base_starts_at_the_plain_models_loss(request, folder, runs, scenario, base):
    import transformers

    first_loss = request.getfixturevalue(runs).scenario(scenario)[0]["losses"][0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / base)
    tokens = tokenizer(f"{PROMPT} {ANSWER} <end>", return_tensors="pt").input_ids
    labels = tokens.index_fill(1, torch.arange(len(PROMPT.split())), -100)
    plain = transformers.LlamaForCausalLM.from_pretrained(folder / base)(tokens, labels=labels)
    assert first_loss == pytest.approx(plain.loss.item(), rel=0.03)


def test_the_full_fine_tune_on_an_xpu(xpu_run):
    assert xpu_run.scenario("full")[0]["device"] == "xpu"
    assert xpu_run.scenario("generate")[0].strip() == ANSWER


@pytest.mark.parametrize(("runs", "bits", "rows"), [("run", 6, 16), ("xpu_run", 8, 32)])
def test_deepspeed_linear_learns_beside_the_loaded_base(request, runs, bits, rows):
    for result in request.getfixturevalue(runs).scenario("linear"):
        # A base that was lost or garbled would leave an error near 1, which rank 4 cannot undo.
        assert result["losses"][0] > 0.3
        assert result["losses"][-1] < 0.03
        assert result["bytes"] == rows * (128 * bits // 8 + 4)
        assert result["unchanged"]
        assert f"fp_dequantize_fp{bits}_bf16" in result["kernels"]


@pytest.mark.parametrize("runs", ["run", "xpu_run"])
def test_deepspeed_linear_quantizes_a_copy_that_moves_to_the_device(request, runs):
    for dtype, error in request.getfixturevalue(runs).scenario("move"):
        assert dtype == "torch.uint8"
        assert 0 < error < 0.04


@pytest.fixture(scope="module")
def small_card_run(folder):
    """The model's state is larger than the card."""
    weights = save_base(folder / "deep", width=128, layers=12)
    train = ["full", "--data=alpaca.jsonl", "--learning_rate=3e-3", *SMALL, "--model=deep/base"]
    train += ["--output_dir=offloaded", *SAVES]
    plan = {
        "trains": train,
        "is cut short": ["remove", f"offloaded/checkpoint-{STEPS}"],
        "resumes": [*train, "--resume"],
        "generates": ["generate", "offloaded", PROMPT],
    }
    machine = {"device": "simulated", "ranks": 1, "memory": 4 * weights}
    return launch(JOB, json.dumps(plan), cwd=folder, env=ENVIRONMENT, **machine)


def test_the_full_recipe_offloads_a_model_that_the_card_cannot_hold(small_card_run):
    (whole,), (resumed,) = map(small_card_run.scenario, ("trains", "resumes"))
    assert whole["wrapper"] == "Stage3Offloaded" and whole["held_out"] < 0.2
    assert (resumed["steps_taken"], resumed["losses"]) == (STEPS - SAVED_AT, whole["losses"])
    assert small_card_run.scenario("generates")[0].strip() == ANSWER


def test_a_mixture_of_experts_trains_at_zero_2_and_3(folder):
    save_base(folder / "experts", family="mixtral", num_local_experts=4, num_key_value_heads=2)
    train = [*RECIPES["full"], *SMALL, "--model=experts/base"]
    offload = f"--deepspeed={REPO / 'examples/recipes/full_offload.json'}"
    plan = {"2": [*train, "--output_dir=moe-2"], "3": [*train, "--output_dir=moe-3", offload]}
    run = launch(JOB, json.dumps(plan), device="xpu", cwd=folder, env=ENVIRONMENT)
    found = [run.scenario(stage)[0] for stage in plan]
    assert [each["wrapper"] for each in found] == ["Stage12Scattered", "Stage3Offloaded"]
    assert all(each["losses"][0] > 1.5 and each["held_out"] < 0.2 for each in found)


@pytest.mark.parametrize("script", ["full", "lora"])
def test_long_merged_batches_on_a_small_card_give_the_resident_jobs_losses(folder, script):
    weights = save_base(folder / script / "long", width=64, layers=48)
    train = [script, "--data=data.txt", f"--model={script}/long/base", "--max_length=64"]
    train += ["--gradient_accumulation_steps=4", "--max_steps=2", "--logging_steps=1"]
    train += ["--held_out=0", "--learning_rate=1e-3", *["--base=bf16"] * (script == "lora")]
    jobs = {
        "small": (3 * weights // 2, []),
        "large": (1 << 30, ["--per_device_train_batch_size=1"]),
    }
    found = {}
    for name, (memory, more) in jobs.items():
        plan = {name: [*train, *more, f"--output_dir={script}-{name}"]}
        machine = {"device": "simulated", "ranks": 1, "memory": memory, "env": ENVIRONMENT}
        (found[name],) = launch(JOB, json.dumps(plan), cwd=folder, **machine).scenario(name)
    assert "offloaded checkpoints" in found["small"]["printed"]
    assert "micro batches as one" in found["small"]["printed"]
    assert "offloaded" not in found["large"]["printed"]
    assert found["small"]["losses"] == pytest.approx(found["large"]["losses"], rel=0.02)

"""What scripts for CUDA do, a few lines of each. Nothing here names an XPU but to check."""

import io
import pickle
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.cuda import current_device, device_count, is_available

from tests.rigs.simulated_xpu import devices
from tests.rigs.worker import run_scenarios


def spellings():
    x = torch.ones(2)
    made = [
        x.cuda(),
        x.to("cuda"),
        x.to(device="cuda:0", dtype=torch.half),
        x.to(torch.device("cuda", 0), non_blocking=True),
        x.to(0),
        x.new_zeros(2, device="cuda"),
        x.type(torch.cuda.HalfTensor),
        x.type("torch.cuda.LongTensor"),
        torch.cuda.FloatTensor([1, 2]),
        torch.tensor([1], device=current_device()),
        torch.randn_like(x, device="cuda"),
        torch.arange(3, device=torch.device(type="cuda")),
        torch.rand(2, device="cuda", generator=torch.Generator(device="cuda").manual_seed(1)),
        nn.Linear(2, 2, device="cuda").weight,
        nn.Linear(2, 2).cuda().weight,
        nn.Linear(2, 2).to("cuda:0").weight,
    ]
    with torch.device("cuda"):
        made.append(torch.zeros(2))
    assert all(each.is_xpu and each.is_cuda for each in made)
    assert {each.device for each in made} == {torch.device("cuda:0")}
    assert x.cuda("cuda:1").device.index == x.cuda(1).device.index == 1
    assert isinstance(x.cuda(), torch.cuda.FloatTensor) and not x.is_cuda
    assert x.cuda().type() == "torch.cuda.FloatTensor"
    assert x.pin_memory().is_pinned()
    with torch.device("meta"):
        assert torch.zeros(2).is_meta


def questions():
    device = torch.ones(1).cuda().device
    assert is_available() and device_count() == 2
    assert device.type == "cuda" and {"cuda": 1}[device.type] and f"{device}" == "cuda:0"
    assert torch.ones(1).device.type == "cpu"
    assert torch.cuda.get_device_capability()[0] == torch.cuda.get_device_properties(0).major >= 8
    assert torch.cuda.get_device_properties(device).total_memory and torch.cuda.get_device_name(0)
    assert torch.cuda.is_bf16_supported() and dist.is_nccl_available()
    assert float(torch.version.cuda) >= 11 and torch.cuda.nccl.version() >= (2, 10)
    assert torch.backends.cudnn.is_available() and torch.backends.cuda.is_built()


def defaults():
    torch.set_default_device("cuda")
    assert torch.ones(1).is_xpu and nn.Linear(1, 1).weight.is_cuda
    for kind in (torch.cuda.HalfTensor, "torch.cuda.HalfTensor"):
        torch.set_default_tensor_type(torch.FloatTensor)
        assert torch.ones(1).is_cpu
        torch.set_default_tensor_type(kind)
        assert torch.ones(1).is_xpu and torch.ones(1).dtype == torch.half
    torch.set_default_tensor_type(torch.FloatTensor)


def loaders():
    rows = torch.utils.data.TensorDataset(torch.ones(4, 2))
    for options in ({}, {"pin_memory_device": "cuda"}, {"num_workers": 1}):
        (batch,) = next(iter(torch.utils.data.DataLoader(rows, pin_memory=True, **options)))
        assert batch.is_pinned() and batch.cuda(non_blocking=True).is_xpu


def data_parallel():
    layer, x = nn.Linear(2, 2).cuda(), torch.rand(4, 2).cuda()
    torch.testing.assert_close(nn.DataParallel(layer, device_ids=[0, 1])(x), layer(x))
    assert b"ds_xpu" not in pickle.dumps(nn.DataParallel(layer))


def optimizers():
    for options in ({"fused": True}, {"foreach": True}):
        weight = nn.Parameter(torch.ones(2, device="cuda"))
        optimizer, scaler = torch.optim.AdamW([weight], 0.1, **options), torch.cuda.amp.GradScaler()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        assert weight.max() < 0.95


def lightning():
    from lightning import Fabric, Trainer

    for kind in (Fabric, Trainer):
        assert kind(accelerator="cuda", devices=1).strategy.root_device == torch.device("xpu:0")


def libraries_get_the_truth():
    import accelerate
    import transformers.utils
    from deepspeed.accelerator import get_accelerator

    assert get_accelerator().device_name() == "xpu"
    assert not accelerate.utils.is_cuda_available() and accelerate.utils.is_xpu_available()
    assert not transformers.utils.is_torch_cuda_available()


def memory_streams_and_seeds():
    torch.cuda.reset_max_memory_allocated()
    held = torch.empty(1 << 20, device="cuda")
    assert torch.cuda.max_memory_allocated("cuda:0") >= held.nbytes
    assert torch.cuda.memory.memory_allocated() >= held.nbytes
    assert "allocated_bytes" in torch.cuda.memory_summary()
    stream, done = torch.cuda.Stream(), torch.cuda.Event()
    with torch.cuda.stream(stream), torch.cuda.nvtx.range("work"):
        assert torch.cuda.current_stream() == stream
        done.record()
    torch.cuda.synchronize()
    with torch.cuda.device("cuda:1"):
        assert current_device() == 1
    torch.cuda.manual_seed_all(3)
    state, first = torch.cuda.get_rng_state(), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(first, torch.rand(4, device="cuda"))
    assert torch.equal(torch.cuda.default_generators[0].get_state(), torch.cuda.get_rng_state(0))
    assert torch.cuda.memory_stats()["num_alloc_retries"] == torch.cuda.memory_stats()["num_ooms"]
    assert torch.cuda.default_stream() == torch.cuda.current_stream() != stream
    torch.cuda.Event(blocking=True, enable_timing=True).record()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True


def mixed_precision():
    layer, x = nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda")
    contexts = [
        torch.cuda.amp.autocast(dtype=torch.bfloat16),
        torch.autocast("cuda", torch.bfloat16),
        torch.amp.autocast(device_type=x.device.type, dtype=torch.bfloat16, enabled=x.is_cuda),
    ]
    for context in contexts:
        with context:
            assert layer(x).dtype == torch.bfloat16 and torch.is_autocast_enabled()
    for scaler in (torch.cuda.amp.GradScaler(), torch.amp.GradScaler("cuda"), torch.GradScaler()):
        assert scaler.is_enabled() and scaler.scale(x)[0] == 65536
    devices.set_fp64(False)
    scaler, optimizer = torch.GradScaler(growth_interval=1), torch.optim.SGD(layer.parameters())
    scaler.scale(layer(x).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    devices.set_fp64(True)
    assert scaler.get_scale() == 2 * 65536 and layer.bias.grad.tolist() == [1] * 4


def files():
    saved = io.BytesIO()
    torch.save({"path": "runs/cuda:0", "device": torch.device("cuda"), "x": torch.ones(1)}, saved)
    for place in ("cuda:1", torch.device("cuda:1"), {"cpu": "cuda:1"}, lambda s, _: s.cuda(1)):
        loaded = torch.load(io.BytesIO(saved.getvalue()), map_location=place)
        assert loaded["x"].device == torch.device("xpu:1") and loaded["path"] == "runs/cuda:0"
    plain = pickle.dumps([torch.device("cuda"), torch.ones(1).cuda()])
    assert b"cuda" not in plain and b"ds_xpu" not in plain


def branchy(x):
    with torch.cuda.amp.autocast(dtype=torch.bfloat16, enabled=x.device.type == "cuda"):
        y = x @ torch.ones(2, 2, device="cuda").to("cuda")
    return y + x.is_cuda + torch.cuda.is_available() + torch.ones(2).cuda().bfloat16()


def scripted(x):
    return x + torch.ones(2, device=x.device)


def compilers():
    x = torch.ones(2, 2, device="cuda")
    compiled = torch.compile(branchy, backend="aot_eager", fullgraph=True)(x)
    assert compiled.dtype == torch.bfloat16 and compiled[0, 0] == 5
    asks = torch.compile(lambda x: x * torch.cuda.get_device_capability()[0], backend="eager")
    assert asks(x)[0, 0] == 8
    assert torch.jit.script(scripted)(x)[0, 0] == 2


def profiler():
    kinds = torch.profiler.ProfilerActivity
    assert kinds.XPU in torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]).activities


def what_cannot_be_mapped():
    from torch.utils.cpp_extension import CUDAExtension

    for name, alternative in {"apex.amp": "FusedAdam", "pynvml": "xpu-smi"}.items():
        with pytest.raises(ImportError, match=alternative):
            import_module(name)
    assert find_spec("apex") is None
    with pytest.raises(OSError, match="Triton"):
        CUDAExtension("mine", ["mine.cu"])
    with pytest.raises(AssertionError, match="cannot map"):
        torch.cuda.cudart()


def transformers_settings():
    import transformers

    assert not transformers.TrainingArguments("out", tf32=True).tf32
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="flash_attention_2"
    ).cuda()
    ids = torch.tensor([[1, 2, 3, 4]], device="cuda")
    assert model.config._attn_implementation == "ds_xpu"
    assert model(ids, position_ids=ids - 1).logits.is_xpu
    model.save_pretrained("model")
    for place in ("cuda", "cuda:1", {"": "cuda:1"}, {"": 1}, "auto"):
        assert type(model).from_pretrained("model", device_map=place).lm_head.weight.is_xpu
    assert all(x.is_xpu for x in load_file("model/model.safetensors", device="cuda:0").values())
    for part in (model, model.model):
        packed = part(ids, position_ids=(ids - 1) % 2)[0]
        torch.testing.assert_close(packed.view(2, 2, -1), part(ids.view(2, 2))[0])
        with pytest.raises(ValueError, match="numbers its packed sequences"):
            part(ids, attention_mask=(ids + 1) // 2)


def forced_flash():
    attention = torch.nn.functional.scaled_dot_product_attention
    x, mask = torch.randn(1, 2, 5, 8, device="cuda"), torch.ones(5, 5, device="cuda").tril() > 0
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        forced = attention(x, x, x, mask)
        assert not torch.backends.cuda.math_sdp_enabled()
    torch.testing.assert_close(forced, attention(x, x, x, is_causal=True))


def visible_devices():
    code = "import os, torch; {}; print(torch.cuda.device_count(), os.environ['ZE_AFFINITY_MASK'])"
    for prefix, line in (("", "os.environ['CUDA_VISIBLE_DEVICES'] = '1'"), (" 1,", "pass")):
        given = ["env", f"CUDA_VISIBLE_DEVICES={prefix}"] if prefix else []
        output = subprocess.check_output([*given, sys.executable, "-c", code.format(line)])
        assert output.split() == [b"1", b"1"]


SCENARIOS = [
    spellings,
    forced_flash,
    questions,
    defaults,
    loaders,
    data_parallel,
    optimizers,
    lightning,
    libraries_get_the_truth,
    memory_streams_and_seeds,
    mixed_precision,
    files,
    compilers,
    profiler,
    what_cannot_be_mapped,
    transformers_settings,
    visible_devices,
]

if __name__ == "__main__":
    run_scenarios({each.__name__: each for each in SCENARIOS})

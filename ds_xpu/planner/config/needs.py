"""The ops, packages and hardware that a config needs, and whether they exist here."""

import json
from collections.abc import Iterator
from importlib.util import find_spec

from ds_xpu.commands.findings import Check, Status, fix
from ds_xpu.op_builder.catalog import builder_class
from ds_xpu.op_builder.support import OPS
from ds_xpu.planner.config.parser import Parsed
from ds_xpu.planner.config.source import Config, value_at
from ds_xpu.zero import offloads_to

# By optimizer, its builder on the device and its builder when offloaded.
_OPTIMIZER_BUILDERS = {
    "adam": ("FusedAdamBuilder", "CPUAdamBuilder"),
    "adamw": ("FusedAdamBuilder", "CPUAdamBuilder"),
    "muon": ("FusedAdamBuilder", "CPUAdamBuilder"),
    "lion": ("FusedLionBuilder", "CPULionBuilder"),
    "lamb": ("FusedLambBuilder", "FusedLambBuilder"),
    "adagrad": (None, "CPUAdagradBuilder"),
    None: (None, "CPUAdamBuilder"),  # Trainer and Accelerate put it in place of the script's own
}
_MONITOR_PACKAGES = {
    "tensorboard": ("tensorboard", "tensorboardX"),
    "wandb": ("wandb",),
    "comet": ("comet_ml",),
}


def check_needs(config: Config, parsed: Parsed) -> list[Check]:
    needs = dict(_builders(config, parsed))
    checks = [
        Check("config.ops", status, f"{setting} works only on NVIDIA GPUs.", instead)
        for setting, status, instead in _cuda_only(parsed)
    ]
    checks += _check_monitors(config)
    for builder, setting in needs.items():
        op = OPS[builder]
        if op.provider == "unavailable":
            summary = f"{setting} needs the op {op.name}, which Intel GPUs lack."
            checks.append(Check("config.ops", "fail", summary, f"Instead, {op.note}."))
        elif not builder_class(builder)().is_compatible():
            summary = f"{setting} needs the op {op.name}, which this machine cannot build."
            command = "sudo apt install g++" + (" libaio-dev" if op.needs_libaio else "")
            checks.append(Check("config.ops", "fail", summary, fix("Where the job runs:", command)))
    names = ", ".join(OPS[builder].name for builder in needs)
    return checks or [Check("config.ops", "ok", f"Of DeepSpeed's ops, it needs {names or 'none'}.")]


def _builders(config: Config, parsed: Parsed) -> Iterator[tuple[str, str]]:
    zero = parsed.zero_config
    offloaded = offloads_to(zero.offload_optimizer) is not None
    on_device, on_host = _OPTIMIZER_BUILDERS.get(parsed.optimizer_name, (None, None))
    builder = on_host if offloaded else on_device
    if builder and parsed.optimizer_name is None:
        if parsed.zero_force_ds_cpu_optimizer:
            yield builder, "offload_optimizer"
    elif builder and not value_at(config, "optimizer.params.torch_adam"):
        yield builder, f"The optimizer {parsed.optimizer_name}"
    if zero.stage == 3:
        if "nvme" in (offloads_to(zero.offload_optimizer), offloads_to(zero.offload_param)):
            yield "AsyncIOBuilder", "NVMe offload"
        weights = zero.zero_quantized_weights or zero.zero_quantized_nontrainable_weights
        if weights or zero.zero_quantized_gradients:
            yield "QuantizerBuilder", "ZeRO++"
    if value_at(config, "aio.use_gds"):
        yield "GDSBuilder", "aio.use_gds"
    if parsed.compile_config.deepcompile:
        yield "DeepCompileBuilder", "compile.deepcompile"
    if parsed.hybrid_engine.enabled:
        yield "InferenceBuilder", "hybrid_engine"
    drops_tokens = value_at(config, "data_efficiency.data_routing.random_ltd.enabled")
    if parsed.data_efficiency_enabled and drops_tokens:
        yield "RandomLTDBuilder", "random_ltd"


def _check_monitors(config: Config) -> Iterator[Check]:
    for monitor, packages in _MONITOR_PACKAGES.items():
        if value_at(config, f"{monitor}.enabled") and not any(map(find_spec, packages)):
            summary = f"{monitor}.enabled needs the package {packages[0]}, which is not installed."
            advice = fix("Where the job runs:", f"pip install {packages[0]}")
            yield Check("config.ops", "warn", summary, advice)


def _cuda_only(parsed: Parsed) -> Iterator[tuple[str, Status, str]]:
    """Each such setting, whether it stops the job or only slows it, and what to use instead."""
    zero, experts = parsed.zero_config, parsed.expert_parallel_config
    if parsed.deterministic_mode:
        instead = "Remove it, and call torch.use_deterministic_algorithms(True) in the script."
        yield "deterministic_mode", "fail", instead
    if zero.offload_optimizer and zero.offload_optimizer.super_offload:
        yield "super_offload", "fail", 'Remove it, and keep offload_optimizer with "device": "cpu".'
    if zero.reflow:
        instead = "Reflow still runs. Bind each rank near its GPU with DS_XPU_BIND_CPUS=1."
        yield "Reflow's batched copying, and its choice of NUMA node,", "warn", instead
    if experts.enabled:
        for key, refused, instead in (
            ("async_split_plan", (True,), "false"),
            ("combine_impl", ("fused_weighted_sum",), '"weighted_sum"'),
            ("row_weighting_impl", ("fused", "activation"), '"eager"'),
            ("comm_backend", ("deepep",), '"comm"'),
        ):
            if (value := getattr(experts, key)) in refused:
                yield f"expert_parallel.{key} = {json.dumps(value)}", "fail", f"Use {instead}."

    if (backend := parsed.tensor_parallel_config.vocab_parallel_ce_backend) != "torch":
        instead = 'Use "torch": the fused kernels give way to torch\'s ops anyway.'
        yield f'The kernel behind vocab_parallel_ce_backend = "{backend}"', "warn", instead
    if parsed.quantization_config.subchannel.enabled:
        instead = "Remove it and train in bf16: here it is simulated in fp32, which is slower."
        yield "The FP8 and INT8 matmul of quantization.subchannel", "warn", instead
    # DeepSpeed 0.20.3 has no such section.
    if (torchao := getattr(parsed.quantization_config, "torchao", None)) and torchao.enabled:
        yield "The FP8 training of quantization.torchao", "fail", "Remove it and train in bf16."

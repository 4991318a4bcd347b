"""The configurations that the matrix trains. docs/training.md's table is made from this list."""

from dataclasses import dataclass, field

STEPS = 6
MICRO_BATCH = 4
OVERFLOW_STEP = 2
SCALE_POWER = 8

# Adam ignores the scale of its gradients unless eps rivals them, and would then hide a wrong
# average or a missed clip.
ADAM = {"lr": 0.02, "betas": [0.9, 0.99], "eps": 3e-3, "weight_decay": 0.1}
OPTIMIZERS = {
    "AdamW": ADAM,
    "Adam": ADAM | {"adam_w_mode": False, "weight_decay": 0.01},
    "Lamb": ADAM | {"lr": 0.1, "max_coeff": 10.0, "min_coeff": 0.01},
    "Lion": {"lr": 0.008, "betas": [0.9, 0.99], "weight_decay": 0.1},
    "Adagrad": {"lr": 0.03, "eps": 3e-3},
    "SGD": {"lr": 0.2, "momentum": 0.9},
    "Muon": {"lr": 0.02, "momentum": 0.9},
}
KERNELS = {"AdamW": "adam", "Adam": "adam", "Muon": "adam", "Lamb": "lamb", "Lion": "lion"}


@dataclass(frozen=True)
class Case:
    feature: str
    stage: int
    dtype: str
    optimizer: str = "AdamW"
    accumulation: int = 1
    clipping: float = 0.0
    offload: str | None = None  # where the optimizer's state goes
    offload_parameters: bool = False
    model: str = "plain"
    zero: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)

    @property
    def name(self):
        return f"{self.feature}, ZeRO-{self.stage}, {self.dtype}"

    @property
    def compared_with(self):
        return "stock DeepSpeed" if self.model == "moe" or self.optimizer == "Muon" else "torch"

    @property
    def kernel(self):
        """The SYCL kernel that must do the update, if one of ours does."""
        if self.fused:
            return f"partition_{KERNELS[self.optimizer]}"
        return None if self.offload else KERNELS.get(self.optimizer)

    @property
    def fused(self):
        wrapped = self.stage or self.dtype != "fp32"
        return wrapped and self.optimizer in ("Adam", "AdamW", "Lion") and not self.offload

    @property
    def vocab_size(self):
        # DeepSpeed keeps a partition of under 1 MiB in memory, whatever the config says.
        return 66_000 if self.offload == "nvme" else 256

    def config(self, nvme_path):
        zero = {"stage": self.stage, "reduce_bucket_size": 4096, **self.zero}
        zero |= {"stage3_param_persistence_threshold": 100}
        if self.offload:
            place = {"device": self.offload, "pin_memory": True}
            place |= {"nvme_path": str(nvme_path)} if self.offload == "nvme" else {}
            zero["offload_optimizer"] = place
            if self.offload_parameters:
                zero["offload_param"] = place | {"buffer_size": 1 << 21, "max_in_cpu": 0}
        scaling = {"initial_scale_power": SCALE_POWER, "hysteresis": 1}
        return {
            "train_micro_batch_size_per_gpu": MICRO_BATCH,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": self.clipping,
            "optimizer": {"type": self.optimizer, "params": OPTIMIZERS[self.optimizer]},
            "bf16": {"enabled": self.dtype == "bf16"},
            "fp16": {"enabled": self.dtype == "fp16", **scaling},
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": self.optimizer in ("Lamb", "SGD"),
            **self.extra,
        }


def _cases(feature, pairs, **options):
    """`pairs` lists stages with their precisions, as in "0:fp32 3:bf16"."""
    return [Case(feature, int(pair[0]), pair[2:], **options) for pair in pairs.split()]


_EVERY_PAIR = " ".join(f"{stage}:{t}" for stage in range(4) for t in ("fp32", "bf16", "fp16"))
_CLIPPED = {"accumulation": 2, "clipping": 0.25}
_CHECKPOINTS_ON_CPU = {"partition_activations": True, "cpu_checkpointing": True}

CASES = [
    *_cases("AdamW", _EVERY_PAIR),
    *_cases("Adam", "0:fp32 2:bf16", optimizer="Adam"),
    *_cases("Lamb", "0:fp32 0:bf16 0:fp16 1:fp32", optimizer="Lamb"),
    *_cases("Lion", "0:fp32 2:bf16 3:fp16", optimizer="Lion"),
    *_cases("Adagrad", "0:fp32 2:bf16", optimizer="Adagrad"),
    *_cases("SGD", "0:fp32 3:bf16", optimizer="SGD"),
    *_cases("Muon", "2:bf16", optimizer="Muon"),
    *_cases("Accumulation and clipping", "0:fp32 1:bf16 2:fp16 3:fp32", **_CLIPPED),
    *_cases(
        "Accumulation in fp32",
        "1:bf16",
        extra={"data_types": {"grad_accum_dtype": "fp32"}},
        **_CLIPPED,
    ),
    *_cases("overlap_comm", "1:fp32 2:bf16 3:bf16", zero={"overlap_comm": True}),
    *_cases("AdamW offloaded to CPU", "1:fp32 2:fp16 3:bf16", offload="cpu", **_CLIPPED),
    *_cases("Lion offloaded to CPU", "2:bf16", optimizer="Lion", offload="cpu"),
    *_cases("Adagrad offloaded to CPU", "2:fp32", optimizer="Adagrad", offload="cpu"),
    *_cases("Parameters offloaded to CPU", "3:fp16", offload="cpu", offload_parameters=True),
    *_cases("AdamW offloaded to NVMe", "3:fp32", offload="nvme"),
    *_cases("Parameters offloaded to NVMe", "3:bf16", offload="nvme", offload_parameters=True),
    *_cases("Activation checkpointing", "2:bf16 3:fp32", model="checkpointed"),
    *_cases(
        "Activation checkpoints on the CPU",
        "3:bf16",
        model="checkpointed",
        extra={"activation_checkpointing": _CHECKPOINTS_ON_CPU},
    ),
    *_cases("zero.Init", "3:fp32 3:bf16", model="zero.Init"),
    *_cases("Mixture of experts", "0:fp32 2:bf16", model="moe"),
    # Last, because a pipeline leaves its process groups in DeepSpeed's globals.
    *_cases("Pipeline parallelism", "0:fp32 1:bf16", model="pipeline", accumulation=2),
]

"""Lives one history with DeepSpeed, and holds it to the reference after every event."""

import copy
import math

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from deepspeed import utils

import ds_xpu.optim
from tests.truth.model import Model, OutOfMemory, batch
from tests.truth.reference import ADAM, SGD, Reference
from tests.zero import toy
from tests.zero.features import save

CLIENTS = {"torch's": torch.optim.AdamW, "ours": ds_xpu.optim.AdamW, "SGD": torch.optim.SGD}
# The error allowed, as a share of the distance that the weights have moved.
TOLERANCES = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05}
OF_8_BITS = 0.08


def settings(config):
    precision, optimizer = config["precision"], config["optimizer"]
    zero = {
        "stage": config["stage"],
        "reduce_bucket_size": config["bucket"],
        "allgather_bucket_size": config["bucket"],
        "stage3_param_persistence_threshold": config["persistence"],
        "stage3_max_reuse_distance": config["reuse distance"],
        "overlap_comm": config["overlap"],
        **config.get("zero", {}),
    }
    offloads = {"optimizer": ["offload_optimizer"], None: []}
    for key in offloads.get(config["offload"], ["offload_optimizer", "offload_param"]):
        zero[key] = {"device": "cpu"}
    masters = toy.BF16_MASTERS if precision == "bf16 masters" else {}
    result = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": config["accumulation"],
        "gradient_clipping": config["clipping"],
        "bf16": {"enabled": "bf16" in precision, **masters},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 4, "loss_scale_window": 1},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    if "fp32 sums" in precision:
        result["data_types"] = {"grad_accum_dtype": "fp32"}
    if optimizer not in CLIENTS:
        mode = {"adam_w_mode": False} if optimizer == "Adam" else {}
        result["optimizer"] = {"type": optimizer, "params": ADAM | mode}
    return result


class Job:
    def __init__(self, spec, config, folder):
        self.spec, self.config, self.folder = spec, config, folder
        self.reference = Reference(spec, config, dist.get_world_size())
        self.engine = self.start(seed=0)
        self.batches, self.moved = 0, 0.0
        self.tolerance = TOLERANCES[config["precision"][:4]]
        self.tolerance += OF_8_BITS * (config["optimizer"] == "AdamW8bit")

    def start(self, seed, **more):
        model, config = Model(self.spec, seed), settings(self.config) | more
        mixes = self.config["stage"] == 3 and self.config["offload"] != "parameters"
        if self.spec["adapter"] and mixes:
            config.setdefault("data_types", {})["keep_in_fp32_modules"] = ["adapter"]
        options = {"model_parameters": model.groups()}
        if kind := CLIENTS.get(self.config["optimizer"]):
            optimizer = kind(model.groups(), **(SGD if kind is torch.optim.SGD else ADAM))
            steady = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)
            options = {"optimizer": optimizer, "lr_scheduler": steady}
        with toy.choosing(fused=True):
            return deepspeed.initialize(model=model, config=config, **options)[0]

    def live(self, history):
        try:
            for name, *arguments in history:
                getattr(self, name.replace(" ", "_"))(*arguments)
            self.step()  # which shows what the last event left behind
        finally:
            self.engine.destroy()

    # The events.

    def step(self):
        self._finish_step(self.config["accumulation"])

    def nan(self):
        if (self.config["stage"], self.config["precision"]) == (0, "fp32"):
            return  # with no wrapper, nothing is skipped, as in plain torch
        before = self._weights()
        for index in range(self.config["accumulation"]):
            spoiled = index == 0 and dist.get_rank() == dist.get_world_size() - 1
            self.engine.backward(self._loss() * (math.nan if spoiled else 1))
            self.engine.step()
        torch.testing.assert_close(self._weights(), before, rtol=0, atol=0)

    def failed_backward(self, micro_batch, owner):
        done = self._micro_steps(micro_batch % self.config["accumulation"])
        with pytest.raises(OutOfMemory):
            self.engine.backward(self._loss(fails=True))
        self._give_up(done, owner)

    def abandoned_batch(self, micro_batch, owner):
        done = self._micro_steps(micro_batch % self.config["accumulation"])
        self.engine.backward(self._loss())
        self._give_up(done, owner)

    def evaluate(self):
        self.engine.eval()
        with torch.no_grad():
            found, truth = self._loss(), self.reference.loss([self.batches], [dist.get_rank()])
        self.engine.train()
        assert float(found) == pytest.approx(float(truth), rel=2 * self.tolerance)

    def look(self):
        named = self.engine.module.named_parameters()
        masters = {name: utils.safe_get_full_fp32_param(p) for name, p in named if p.requires_grad}
        self._check({name: m.float().cpu() for name, m in masters.items() if m is not None})

    def lr(self, value):
        for optimizer in self.engine.optimizer, self.reference.optimizer:
            for group in optimizer.param_groups:
                group["lr"] = value

    def edit(self, way):
        values = Model(self.spec, seed=self.batches + 1).first.state_dict()
        self.reference.model.first.load_state_dict(values)
        layer = self.engine.module.first
        if way == "safe_set" and self.config["stage"]:
            for name, param in layer.named_parameters():
                utils.safe_set_full_fp32_param(param, values[name].to(self.engine.device))
        else:
            with deepspeed.zero.GatheredParameters(list(layer.parameters()), modifier_rank=0):
                if way == "load_state_dict":
                    layer.load_state_dict(values)
                else:
                    for name, param in layer.named_parameters():
                        param.data.copy_(values[name])
        self._check(self._weights())

    def reload(self, way):
        stepped = any(self.reference.optimizer.state.values())
        is_adam = self.config["optimizer"] != "SGD"
        universal = way == "universal" and bool(self.config["stage"]) and stepped and is_adam
        save(self.engine, self.folder, universal)
        if way == "into the running engine":
            saved = copy.deepcopy((self.reference, self.moved))
            self.step()
            self.reference, self.moved = saved
        else:
            self.engine.destroy()
            self.engine = self.start(seed=99, checkpoint={"load_universal": universal})
        options = {
            "weights only": {"load_optimizer_states": False, "load_lr_scheduler_states": False},
            "module only": {"load_module_only": True},
        }
        tag = "saved_universal" if universal else "saved"
        self.engine.load_checkpoint(self.folder, tag, **options.get(way, {}))
        if way in options:
            self.reference.new_optimizer()
        self._check(self._weights())

    # What they share.

    def _loss(self, fails=False):
        self.batches += 1
        x = batch(self.spec["width"], dist.get_rank(), self.batches).to(self.engine.device)
        return self.engine(x, self.batches, fails)

    def _micro_steps(self, count):
        for _ in range(count):
            self.engine.backward(self._loss())
            self.engine.step()
        return count

    def _give_up(self, done, owner):
        (self.engine if owner == "engine" else self.engine.optimizer).zero_grad()
        self._finish_step(self.config["accumulation"] - done)

    def _finish_step(self, count):
        self._micro_steps(count)
        before = self.reference.weights()
        norm = self.reference.step(range(self.batches - count + 1, self.batches + 1))
        self.moved += _distance(self.reference.weights(), before)
        self._check(self._weights())
        if found := self.engine.get_global_grad_norm():
            assert float(found) == pytest.approx(norm, rel=4 * self.tolerance)

    def _weights(self):
        module = self.engine.module
        with deepspeed.zero.GatheredParameters(list(module.parameters())):
            return {name: p.detach().float().cpu().clone() for name, p in module.named_parameters()}

    def _check(self, found):
        truth = self.reference.weights()
        size = _distance(truth, dict.fromkeys(truth, 0))
        allowed = self.tolerance * self.moved + size * torch.finfo(self.reference.dtype).eps / 2
        worst = max(found, key=lambda name: (found[name] - truth[name]).norm(), default=None)
        error = _distance(found, truth)
        assert error <= allowed, (
            f"off by {error:.3g} after moving {self.moved:.3g}, most in {worst}"
        )


def _distance(first, second):
    return math.hypot(*(float((first[name] - second[name]).norm()) for name in first))

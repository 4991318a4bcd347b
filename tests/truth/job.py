"""Lives one history with DeepSpeed, and holds it to the reference after every event."""

import copy
import io
import math
from contextlib import nullcontext

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed import utils
from deepspeed.runtime.zero import GatheredParameters
from torch.distributed._functional_collectives import all_reduce, wait_tensor

import ds_xpu.optim
from ds_xpu.zero.frozen import codes
from tests.truth import bounds
from tests.truth.draws import has_our_collectives
from tests.truth.model import Model, OutOfMemory, batch
from tests.truth.reference import ADAM, SGD, Reference
from tests.zero import toy
from tests.zero.features import save

CLIENTS = {"torch's": torch.optim.AdamW, "ours": ds_xpu.optim.AdamW, "SGD": torch.optim.SGD}
OFFLOADS = {
    None: [],
    "optimizer": ["offload_optimizer"],
    "parameters": ["offload_param"],
    "both": ["offload_optimizer", "offload_param"],
}
EDITED = ["body.first.weight", "body.first.bias"]
FROZEN = "body.blocks.0.down.weight"


def settings(config):
    precision, optimizer = config["precision"], config["optimizer"]
    zero = {
        "stage": config["stage"],
        "reduce_bucket_size": config["bucket"],
        "allgather_bucket_size": config["bucket"],
        "stage3_param_persistence_threshold": config["persistence"],
        "stage3_max_reuse_distance": config["reuse distance"],
        "stage3_prefetch_bucket_size": config["prefetch"],
        "stage3_max_live_parameters": config["most live"],
        "sub_group_size": config["sub-group"],
        "overlap_comm": config["overlap"],
        "zero_quantized_gradients": config["compression"] in ("gradients", "both"),
        "zero_quantized_weights": config["compression"] in ("weights", "both"),
        "zero_quantized_nontrainable_weights": bool(config["frozen"]),
        **{key: {"device": "cpu"} for key in OFFLOADS[config["offload"]]},
        **config.get("zero", {}),
    }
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
    if config["frozen"] and not config["zero.Init"]:  # which would freeze every matrix
        result["ds_xpu"] = {"frozen_base": config["frozen"]}
    if "fp32 sums" in precision:
        result["data_types"] = {"grad_accum_dtype": "fp32"}
    if optimizer not in CLIENTS:
        mode = {"adam_w_mode": False} if optimizer == "Adam" else {}
        result["optimizer"] = {"type": optimizer, "params": ADAM | mode}
    return result


def partition(param):
    is_encoded = codes.packed_of(param) is not None
    return codes.decoded(param, param.device) if is_encoded else param.ds_tensor.data


class Job:
    def __init__(self, spec, config, folder):
        self.rank, self.stage = dist.get_rank(), config["stage"]
        if self.stage and not has_our_collectives(config):  # which stop ranks on different paths
            spec = spec | {"one_rank": False}
        self.spec, self.config, self.folder = spec, config, folder
        self.reference = Reference(spec, config, dist.get_world_size())
        self.batches, self.kept = 0, []
        self.start(seed=0)
        encoded = (name for name, p in self.params.items() if codes.packed_of(p) is not None)
        self.reference.set_masters({name: self._weights()[name] for name in encoded})

    def start(self, seed=None, **more):
        """With no seed, on the model that is there."""
        config = settings(self.config) | more
        mixes = self.stage == 3 and self.config["offload"] not in ("parameters", "both")
        partitions = self.stage == 3 and self.config["zero.Init"]
        if self.spec["adapter"] and mixes and not partitions:
            config.setdefault("data_types", {})["keep_in_fp32_modules"] = ["adapter"]
        if seed is not None:
            with deepspeed.zero.Init(config_dict_or_path=config) if partitions else nullcontext():
                self.model = Model(self.spec)
            with GatheredParameters(list(self.model.parameters()), modifier_rank=0):
                self.model.draw_weights(seed)
        self.params = dict(self.model.named_parameters())
        self.params[FROZEN].requires_grad_()
        options = {"model_parameters": self.model.groups()}
        if kind := CLIENTS.get(self.config["optimizer"]):
            optimizer = kind(self.model.groups(), **(SGD if kind is torch.optim.SGD else ADAM))
            steady = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)
            options = {"optimizer": optimizer, "lr_scheduler": steady}
        with toy.choosing(fused=True):
            self.engine = deepspeed.initialize(model=self.model, config=config, **options)[0]
        self.params[FROZEN].requires_grad_(FROZEN not in self.reference.frozen)

    def live(self, history):
        try:
            for name, *arguments in history:
                getattr(self, name.replace(" ", "_"))(*arguments)
            self.step()  # which shows what the last event left behind
            self.look()
            assert all(weight.float().isfinite().all() for weight in self.kept)
        finally:
            self.engine.destroy()

    # Steps, in the ways that scripts take them.

    def step(self, way="engine", edited=None):
        count, weights = self.config["accumulation"], self._weights() | (edited or {})
        if way == "own boundaries" and self.stage >= 2:
            for index in range(count):
                self.engine.set_gradient_accumulation_boundary(index == count - 1)
                self.engine.backward(self._loss())
                if count > 1:
                    self.engine.zero_grad()  # which stock DeepSpeed ignores
            self.engine.step()
            self.engine.set_gradient_accumulation_boundary(None)
            self.engine.micro_steps = 0
        else:
            self._micro_steps(count, way if self.stage else "engine")
        self._check_step(weights, count)

    def sum_the_loss(self):
        """Between the backward pass and the step, by a collective that Python does not see."""
        count, weights = self.config["accumulation"], self._weights()
        for _ in range(count):
            self.engine.backward(loss := self._loss())
            wait_tensor(all_reduce(loss.detach(), "sum", self.engine.data_parallel_group))
            self.engine.step()
        self._check_step(weights, count)

    def read_the_masters(self):
        """Straight after a step, where offloaded ones are the host's own memory."""
        count, weights = self.config["accumulation"], self._weights()
        self._micro_steps(count)
        for group in self.engine.optimizer.optimizer.param_groups:
            assert all(master.isfinite().all() for master in group["params"] if master.is_cpu)
        self._check_step(weights, count)

    def nan(self):
        if (self.stage, self.config["precision"]) == (0, "fp32"):
            return  # with no wrapper, nothing is skipped, as in plain torch
        before = self._weights()
        for index in range(self.config["accumulation"]):
            spoiled = index == 0 and self.rank == dist.get_world_size() - 1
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

    def edit_gradient(self, way):
        if not has_our_collectives(self.config):
            return
        count, weights = self.config["accumulation"], self._weights()
        self._micro_steps(count - 1)
        self.engine.backward(self._loss())
        params = [self.params[name] for name in EDITED]
        if way == "vectorized":
            utils.safe_update_full_grad_vectorized(params, lambda grad, _: grad * 4)
        for param in params if way == "safe_set" else ():
            utils.safe_set_full_grad(param, utils.safe_get_full_grad(param) * 4)
        self.engine.step()
        self._check_step(weights, count, dict.fromkeys(EDITED, 4))

    # Passes that train nothing.

    def evaluate(self):
        weights = self._weights()
        self._evaluate(weights)

    def input_gradient(self):
        if self.spec["checkpoints"] != "reentrant":  # which torch refuses
            model, x = self.reference.at(self._weights()), self._batch().requires_grad_()
            (found,) = torch.autograd.grad(self.model(x, self.rank, 1), x)
            (truth,) = torch.autograd.grad(model(x.cpu(), self.rank, 1), x)
            assert (found - truth).norm() <= 4 * bounds.tolerance(self.config) * truth.norm()

    def critic(self):
        """As a GAN's generator uses the discriminator."""
        if has_our_collectives(self.config):
            trained = [param for param in self.params.values() if param.requires_grad]
            self.engine.requires_grad_(False)
            loss = self.engine(self._batch().requires_grad_(), self.rank, 1)
            self.engine.scale(loss).backward()
            for param in trained:
                param.requires_grad_()

    def generate_gathered(self):
        if self.stage == 3 and has_our_collectives(self.config):
            weights = self._weights()
            self._loss()  # a batch whose backward pass never comes
            with GatheredParameters(list(self.params.values())):
                if self.rank == 0:
                    self._evaluate(weights, counts=False)
                found = {name: param.detach().cpu() for name, param in self.params.items()}
            assert {n: p.shape for n, p in found.items()} == {
                n: w.shape for n, w in weights.items()
            }

    def keep_a_weight(self):
        def keep(module, _inputs):
            self.kept.append(module.weight.detach())

        self.model.body.last.register_forward_pre_hook(keep)

    def on_one_rank(self, call):
        """What needs no other rank in stock DeepSpeed."""
        self.step()
        weights, persists = self._weights(), self.config["persistence"] == 100_000
        if self.rank == 0 and call == "hook":
            self.engine.basic_optimizer.register_step_post_hook(lambda *_: None)
        if self.rank == 0 and call == "state_dict":
            torch.save(self.engine.optimizer.state_dict(), io.BytesIO())
        if self.rank == 0 and call == "evaluate" and (self.stage < 3 or persists):
            self._evaluate(weights, counts=False)

    # Changes between steps.

    def look(self):
        trained = {name: param for name, param in self.params.items() if param.requires_grad}
        masters = {name: utils.safe_get_full_fp32_param(param) for name, param in trained.items()}
        found = {name: master.cpu() for name, master in masters.items() if master is not None}
        bounds.check(self.reference, found, are_masters=True)

    def lr(self, value):
        for optimizer in self.engine.optimizer, self.reference.optimizer:
            for group in optimizer.param_groups:
                group["lr"] = value

    def freeze(self):
        """Or unfreeze."""
        if (self.stage, self.config["precision"]) != (0, "fp32"):  # torch keeps the moments there
            self.reference.frozen ^= {FROZEN}
            self.params[FROZEN].requires_grad_(FROZEN not in self.reference.frozen)

    def edit(self, way):
        drawn = dict(Model(self.spec).draw_weights(self.batches + 1).named_parameters())
        values, params = {n: drawn[n].data for n in EDITED}, [self.params[n] for n in EDITED]
        if way == "safe_set" and self.stage:
            for param, value in zip(params, values.values(), strict=True):
                utils.safe_set_full_fp32_param(param, value.to(self.engine.device))
            return self.reference.set_masters(values)
        # A persistent weight is always there, and scripts set it as if there were no ZeRO.
        is_there = has_our_collectives(self.config) and all(param.numel() for param in params)
        is_direct = way in ("row", "clamp") and is_there
        with GatheredParameters(params, modifier_rank=0, enabled=not is_direct), torch.no_grad():
            if way == "clamp":
                params[1].clamp_(-100, 100)  # which changes nothing
            elif way == "row":
                params[1].data[3] = self.reference.masters[EDITED[1]][3] = 1.75
            elif way == "load_state_dict":
                self.model.body.first.load_state_dict(
                    dict(zip(("weight", "bias"), values.values(), strict=True))
                )
            else:
                for param, value in zip(params, values.values(), strict=True):
                    param.data.copy_(value)
        if way not in ("row", "clamp"):
            self.reference.set_masters(values)
        if is_direct and self.stage == 3:
            self.step(edited={EDITED[1]: params[1].detach().cpu().clone()})

    def second_engine(self):
        self.reference.set_masters(self._weights())
        self.reference.new_optimizer()
        self.start()

    def rollback(self):
        if self.stage:
            self.step()
            saved = copy.deepcopy((self.engine.optimizer.state_dict(), self.reference))
            self.step()
            by_rank = [saved[0]] * dist.get_world_size()
            self.engine.optimizer.load_state_dict(by_rank, load_from_fp32_weights=True)
            self.reference = saved[1]

    def reload(self, way):
        stepped = any(self.reference.optimizer.state.values())
        is_adam = self.config["optimizer"] != "SGD"
        universal = way == "universal" and bool(self.stage) and stepped and is_adam
        save(self.engine, self.folder, universal)
        if way == "into the running engine":
            saved = copy.deepcopy(self.reference)
            self.step()
            self.reference = saved
        else:
            self.engine.destroy()
            self.start(seed=99, checkpoint={"load_universal": universal})
        options = {
            "weights only": {"load_optimizer_states": False, "load_lr_scheduler_states": False},
            "module only": {"load_module_only": True},
        }
        tag = "saved_universal" if universal else "saved"
        self.engine.load_checkpoint(self.folder, tag, **options.get(way, {}))
        bounds.check(self.reference, self._weights())
        if way in options:
            self.reference.new_optimizer()
        if way == "module only":
            self.reference.set_masters(self._weights())

    # What they share.

    def _batch(self):
        return batch(self.spec["width"], self.rank, self.batches).to(self.engine.device)

    def _loss(self, fails=False, caller=None):
        self.batches += 1
        return (caller or self.engine)(self._batch(), self.rank, self.batches, fails)

    def _evaluate(self, weights, counts=True):
        self.batches += counts
        self.engine.eval()
        with torch.no_grad():
            found = self.engine(self._batch(), self.rank, self.batches)
            truth = self.reference.loss(self.reference.at(weights), self.rank, self.batches)
        self.engine.train()
        assert float(found) == pytest.approx(float(truth), rel=bounds.tolerance(self.config))

    def _micro_steps(self, count, way="engine"):
        # DeepSpeed's own reduction takes only one backward pass for each step.
        way = way if has_our_collectives(self.config) or way == "loss.backward" else "engine"
        for _ in range(count):
            losses = [self._loss(caller=self.model if way == "engine.module" else None)]
            if "two" in way:
                self.batches -= 1
                losses = [losses[0] / 2, self._loss() / 2]
            for loss in losses if way == "two backwards" else [sum(losses)]:
                if "loss.backward" in way or way == "two backwards":
                    self.engine.scale(loss).backward()
                else:
                    self.engine.backward(loss)
            self.engine.step()
        return count

    def _give_up(self, done, owner):
        (self.engine if owner == "engine" else self.engine.optimizer).zero_grad()
        weights, count = self._weights(), self.config["accumulation"] - done
        self._micro_steps(count)
        self._check_step(weights, count)

    def _check_step(self, weights, count, factors=None):
        indexes = range(self.batches - count + 1, self.batches + 1)
        norm, found = self.reference.step(weights, indexes, factors), self._weights()
        bounds.check(self.reference, found)
        if FROZEN in self.reference.frozen:
            assert torch.equal(found[FROZEN], weights[FROZEN])
            self.reference.set_masters({FROZEN: found[FROZEN]})
        if self.config["precision"] == "bf16 masters" and not self.config["compression"]:
            self.reference.set_masters(found)  # they round at random
        if found_norm := self.engine.get_global_grad_norm():
            assert float(found_norm) == pytest.approx(norm, rel=bounds.tolerance(self.config))

    def _weights(self):
        """Read without DeepSpeed, whose own gathering could hide a stale copy."""
        if self.stage < 3:
            return {name: param.detach().cpu().clone() for name, param in self.params.items()}
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(
            everyone, {n: partition(p).cpu().clone() for n, p in self.params.items()}
        )
        return {
            name: torch.cat([each[name] for each in everyone])[: p.ds_numel].view(p.ds_shape)
            for name, p in self.params.items()
        }

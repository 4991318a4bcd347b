"""Each scenario asserts, on three devices, that DataParallel acts as one device would."""

import copy
import gc
from collections import namedtuple
from types import MethodType

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import ds_xpu
from tests.rigs.worker import run_scenarios

Pair = namedtuple("Pair", "left right")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(4, 4, device="xpu")

    def forward(self, *args, **kwargs):
        return self.function(self.linear, *args, **kwargs)


def assert_same_as_one_device(module, inputs, result, **options):
    alone = copy.deepcopy(module)
    expected = result(alone(**inputs))
    actual = result(ds_xpu.DataParallel(module, **options)(**inputs))
    assert_close(actual, expected)
    for output in (actual, expected):
        output.square().mean().backward()
    assert_close([p.grad for p in module.parameters()], [p.grad for p in alone.parameters()])


def bert_with_an_uneven_batch():
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=32, num_hidden_layers=1, **shape)
    model = transformers.BertForSequenceClassification(config).to("xpu").eval()
    tokens = torch.randint(32, (7, 5), device="xpu")
    inputs = {"input_ids": tokens, "attention_mask": (tokens > 3).long()}
    assert_same_as_one_device(model, inputs, lambda output: output.logits)


def gpt2_with_tied_weights_and_a_cache():
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).to("xpu").eval()
    inputs = {"input_ids": torch.randint(32, (6, 5), device="xpu")}
    assert_same_as_one_device(model, inputs, lambda output: output.logits)


def recurrent_layer_along_dimension_one():
    inputs = {"input": torch.randn(5, 6, 4, device="xpu")}
    layer = nn.RNN(4, 3, device="xpu")
    assert_same_as_one_device(layer, inputs, lambda output: output[0], dim=1)


def forward_replaced_on_the_instance():
    layer = nn.Linear(4, 4, device="xpu")
    layer.forward = MethodType(lambda self, rows: rows @ self.weight + self.bias, layer)
    assert_same_as_one_device(layer, {"rows": torch.randn(6, 4, device="xpu")}, lambda out: out)


def each_device_gets_a_share():
    def place(linear, rows):
        where = [rows.device.index, linear.weight.device.index, torch.xpu.current_device()]
        return torch.tensor([where] * len(rows), device=rows.device)

    def devices_for(batch, **options):
        places = ds_xpu.DataParallel(Apply(place), **options)(torch.zeros(batch, 4))
        assert (places == places[:, :1]).all()
        return str(places.device), places[:, 0].tolist()

    assert devices_for(5) == ("xpu:0", [0, 0, 1, 1, 2])
    assert devices_for(2) == ("xpu:0", [0, 1])
    assert devices_for(2, device_ids=[0, 2], output_device=1) == ("xpu:1", [0, 2])
    assert ds_xpu.DataParallel(nn.Linear(4, 4), [1])(torch.zeros(2, 4)).device.index == 1


def nested_arguments_and_results():
    def function(_, pair, *, extras, name):
        scaled = Pair(pair.left * extras["scale"], [pair.right, None])
        return {"pair": scaled, "name": name, "total": pair.left.sum()}

    rows = torch.arange(6.0, device="xpu", requires_grad=True)
    extras = {"scale": torch.tensor(2.0)}
    output = ds_xpu.DataParallel(Apply(function))(Pair(rows, -rows), extras=extras, name="x")
    assert output.pop("name") == "x"
    totals = torch.tensor([1.0, 5.0, 9.0], device="xpu")
    assert_close(output, {"pair": Pair(2 * rows, [-rows, None]), "total": totals})
    output["pair"].left.sum().backward()
    assert rows.grad.tolist() == [2] * 6


def autocast_and_no_grad_reach_the_replicas():
    def function(linear, rows):
        return linear(rows), torch.tensor(torch.is_grad_enabled(), device=rows.device)

    model, rows = ds_xpu.DataParallel(Apply(function)), torch.randn(3, 4)
    with torch.autocast("xpu", torch.bfloat16), torch.no_grad():
        output, grad_enabled = model(rows)
    assert (output.dtype, grad_enabled.tolist()) == (torch.bfloat16, [False] * 3)
    output, grad_enabled = model(rows)
    assert (output.dtype, grad_enabled.tolist()) == (torch.float32, [True] * 3)


def the_first_replica_updates_the_buffers():
    norm = nn.BatchNorm1d(1, momentum=1.0, device="xpu")
    ds_xpu.DataParallel(norm)(torch.arange(6.0).view(6, 1))
    assert norm.running_mean.item() == 0.5


def replicas_are_freed_without_the_collector():
    model = ds_xpu.DataParallel(nn.Linear(64, 64, device="xpu"))
    gc.collect()
    gc.disable()
    before = torch.xpu.memory_allocated(1)
    model(torch.randn(6, 64)).sum().backward()
    after = torch.xpu.memory_allocated(1)
    gc.enable()
    assert after == before


def mistakes_are_named():
    with pytest.raises(ValueError, match="1 and 3 pieces"):
        ds_xpu.DataParallel(Apply(max))(torch.zeros(6, 4), torch.zeros(1, 4))
    with pytest.raises(TypeError, match="Return tensors"):
        ds_xpu.DataParallel(Apply(lambda _, rows: rows.item()))(torch.arange(3))
    with pytest.raises(RuntimeError, match="must have its parameters"):
        ds_xpu.DataParallel(nn.Linear(4, 4))(torch.zeros(6, 4))
    with pytest.raises(ZeroDivisionError):
        ds_xpu.DataParallel(Apply(lambda _, rows: 1 / (rows.device.index - 2)))(torch.zeros(3))


SCENARIOS = [
    bert_with_an_uneven_batch,
    gpt2_with_tied_weights_and_a_cache,
    recurrent_layer_along_dimension_one,
    forward_replaced_on_the_instance,
    each_device_gets_a_share,
    nested_arguments_and_results,
    autocast_and_no_grad_reach_the_replicas,
    the_first_replica_updates_the_buffers,
    replicas_are_freed_without_the_collector,
    mistakes_are_named,
]
torch.manual_seed(0)
run_scenarios({scenario.__name__: scenario for scenario in SCENARIOS})

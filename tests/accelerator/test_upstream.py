"""Fails when the installed DeepSpeed or torch has moved away from what the accelerators assume."""

import ast
import inspect
from functools import reduce
from pathlib import Path

import pytest
import torch
from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator

import ds_xpu.op_builder
from ds_xpu.accelerator.host import HostAccelerator
from ds_xpu.accelerator.xpu import XpuAccelerator

INTERFACE = dict(inspect.getmembers(DeepSpeedAccelerator))
OUR_OWN = {"_devices", "_backend", "_take_device", "_prepare_for_group"}
accelerators = pytest.mark.parametrize("accelerator", [XpuAccelerator, HostAccelerator])


def ours(accelerator):
    classes = [each for each in accelerator.__mro__ if each.__module__.startswith("ds_xpu")]
    members = {name for each in classes for name in vars(each)}
    return {name for name in members if inspect.isfunction(getattr(accelerator, name))}


@accelerators
def test_nothing_is_left_abstract(accelerator):
    assert not accelerator.__abstractmethods__


@accelerators
def test_every_override_still_overrides_something(accelerator):
    assert ours(accelerator) - INTERFACE.keys() == OUR_OWN


@accelerators
def test_overrides_take_every_call_that_the_interface_allows(accelerator):
    for name in ours(accelerator) - OUR_OWN:
        expected = inspect.signature(INTERFACE[name]).parameters
        actual = inspect.signature(getattr(accelerator, name)).parameters
        assert list(actual) == list(expected), name
        optional = [key for key, each in expected.items() if each.default is not each.empty]
        for key in optional:
            assert actual[key].default == expected[key].default, name


@accelerators
def test_properties_are_properties(accelerator):
    for name, member in INTERFACE.items():
        assert isinstance(getattr(accelerator, name), property) == isinstance(member, property)


def torch_xpu_names(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    names = (ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))
    return {name for name in names if name.startswith("torch.xpu.") and not set(name) & set("([")}


def exists(name):
    try:
        reduce(getattr, name.split(".")[1:], torch)
    except AttributeError:
        return False
    return True


def test_every_torch_xpu_name_that_we_use_exists():
    folders = [Path(ds_xpu.__file__).parent, Path(ds_xpu.op_builder.__file__).parent]
    sources = [path for folder in folders for path in folder.rglob("*.py")]
    names = set().union(*map(torch_xpu_names, sources))
    assert "torch.xpu.mem_get_info" in names
    assert [name for name in names if not exists(name)] == []

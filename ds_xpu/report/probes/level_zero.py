"""Ask the Level Zero loader for its GPUs. The structures are those of ze_api.h."""

import ctypes
import os
from collections.abc import Iterator
from ctypes import Structure, byref, c_char, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any, TypeVar

from ds_xpu.commands.child import Facts
from ds_xpu.report.probes import loaded_library

_GPU_ONLY = 1
_INTEGRATED = 1
_FP64 = 2
_HEADER = (("stype", c_uint32), ("pNext", c_void_p))


class _DriverProperties(Structure):
    STYPE = 0x1
    _fields_ = (*_HEADER, ("uuid", c_uint8 * 16), ("version", c_uint32))


class _DeviceProperties(Structure):
    STYPE = 0x3
    _fields_ = (
        *_HEADER,
        ("type", c_uint32),
        ("vendor", c_uint32),
        ("id", c_uint32),
        ("flags", c_uint32),
        ("subdevice_and_clock", c_uint32 * 2),
        ("largest_allocation", c_uint64),
        ("geometry", c_uint32 * 7),
        ("timers", c_uint64 * 2),
        ("uuid", c_uint8 * 16),
        ("name", c_char * 256),
    )


class _ModuleProperties(Structure):
    STYPE = 0x5
    _fields_ = (*_HEADER, ("spirv", c_uint32), ("flags", c_uint32), ("rest", c_uint32 * 9))


class _MemoryProperties(Structure):
    STYPE = 0x7
    _fields_ = (*_HEADER, ("bus", c_uint32 * 3), ("size", c_uint64), ("name", c_char * 256))


class _PciProperties(Structure):
    STYPE = 0x10008
    _fields_ = (*_HEADER, ("address", c_uint32 * 4), ("speed", c_uint64 * 2))


_Properties = TypeVar(
    "_Properties", _DriverProperties, _DeviceProperties, _ModuleProperties, _PciProperties
)


def run() -> Iterator[Facts]:
    yield {"step": "loading libze_loader.so.1"}
    loader = ctypes.CDLL("libze_loader.so.1")
    yield {"loader": loaded_library("libze_loader.so"), "step": "starting the Level Zero driver"}

    status = loader.zeInit(_GPU_ONLY) & 0xFFFFFFFF
    drivers = _handles(loader.zeDriverGet) if status == 0 else []
    yield {"status": status, "step": "listing Level Zero's devices"}
    if not drivers and not os.environ.get("ZE_ENABLE_ALT_DRIVERS"):
        # The loader keeps quiet about a driver that it cannot load.
        try:
            ctypes.CDLL("libze_intel_gpu.so.1")
        except OSError as error:
            yield {"driver_error": str(error)}

    devices = [device for driver in drivers for device in _handles(loader.zeDeviceGet, driver)]
    yield {
        "versions": sorted({_driver_version(loader, driver) for driver in drivers}),
        "devices": [_describe(loader, device) for device in devices],
    }


def lists_a_driver_twice() -> bool:
    loader = ctypes.CDLL("libze_loader.so.1")
    drivers = _handles(loader.zeDriverGet) if loader.zeInit(_GPU_ONLY) == 0 else []
    properties = [_query(loader.zeDriverGetProperties, each, _DriverProperties) for each in drivers]
    return len({(bytes(each.uuid), each.version) for each in properties}) < len(drivers)


def _handles(function: Any, *owner: c_void_p) -> list[c_void_p]:
    count = c_uint32()
    if function(*owner, byref(count), None) != 0:
        return []
    handles = (c_void_p * count.value)()
    function(*owner, byref(count), handles)
    return [c_void_p(handle) for handle in handles]


def _query(function: Any, handle: c_void_p, kind: type[_Properties]) -> _Properties:
    properties = kind(stype=kind.STYPE)
    if status := function(handle, byref(properties)):
        raise OSError(f"{function.__name__} returned {status & 0xFFFFFFFF:#x}")
    return properties


def _driver_version(loader: ctypes.CDLL, driver: c_void_p) -> str:
    version = _query(loader.zeDriverGetProperties, driver, _DriverProperties).version
    return f"{version >> 24}.{version >> 16 & 0xFF}.{version & 0xFFFF}"


def _describe(loader: ctypes.CDLL, device: c_void_p) -> Facts:
    def properties_of(handle: c_void_p) -> _DeviceProperties:
        return _query(loader.zeDeviceGetProperties, handle, _DeviceProperties)

    properties = properties_of(device)
    module = _query(loader.zeDeviceGetModuleProperties, device, _ModuleProperties)
    tiles = _handles(loader.zeDeviceGetSubDevices, device)
    return {
        "name": properties.name.decode(errors="replace"),
        "uuid": bytes(properties.uuid).hex(),
        "tile_uuids": [bytes(properties_of(tile).uuid).hex() for tile in tiles],
        "address": _pci_address(loader, device),
        "integrated": bool(properties.flags & _INTEGRATED),
        "fp64": bool(module.flags & _FP64),
        "memory": _memory(loader, device),
    }


def _memory(loader: ctypes.CDLL, device: c_void_p) -> int:
    count = c_uint32()
    loader.zeDeviceGetMemoryProperties(device, byref(count), None)
    blanks = [_MemoryProperties(stype=_MemoryProperties.STYPE)] * count.value
    memories = (_MemoryProperties * count.value)(*blanks)
    loader.zeDeviceGetMemoryProperties(device, byref(count), memories)
    return sum(memory.size for memory in memories)


def _pci_address(loader: ctypes.CDLL, device: c_void_p) -> str | None:
    try:
        address = _query(loader.zeDevicePciGetPropertiesExt, device, _PciProperties).address
    except (AttributeError, OSError):  # an extension, which loader or driver may lack
        return None
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*address)

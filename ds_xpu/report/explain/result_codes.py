"""Level Zero's result codes by number, which is all that Triton and torch's telemetry print."""

import re
import string

# From ze_api.h: the first number of each run, then the names without ZE_RESULT_.
_RUNS = {
    0x7000_0001: """ERROR_DEVICE_LOST ERROR_OUT_OF_HOST_MEMORY ERROR_OUT_OF_DEVICE_MEMORY
        ERROR_MODULE_BUILD_FAILURE ERROR_MODULE_LINK_FAILURE ERROR_DEVICE_REQUIRES_RESET
        ERROR_DEVICE_IN_LOW_POWER_STATE""",
    0x7001_0000: "ERROR_INSUFFICIENT_PERMISSIONS ERROR_NOT_AVAILABLE",
    0x7002_0000: "ERROR_DEPENDENCY_UNAVAILABLE WARNING_DROPPED_DATA",
    0x7800_0001: """ERROR_UNINITIALIZED ERROR_UNSUPPORTED_VERSION ERROR_UNSUPPORTED_FEATURE
        ERROR_INVALID_ARGUMENT ERROR_INVALID_NULL_HANDLE ERROR_HANDLE_OBJECT_IN_USE
        ERROR_INVALID_NULL_POINTER ERROR_INVALID_SIZE ERROR_UNSUPPORTED_SIZE
        ERROR_UNSUPPORTED_ALIGNMENT ERROR_INVALID_SYNCHRONIZATION_OBJECT ERROR_INVALID_ENUMERATION
        ERROR_UNSUPPORTED_ENUMERATION ERROR_UNSUPPORTED_IMAGE_FORMAT ERROR_INVALID_NATIVE_BINARY
        ERROR_INVALID_GLOBAL_NAME ERROR_INVALID_KERNEL_NAME ERROR_INVALID_FUNCTION_NAME
        ERROR_INVALID_GROUP_SIZE_DIMENSION ERROR_INVALID_GLOBAL_WIDTH_DIMENSION
        ERROR_INVALID_KERNEL_ARGUMENT_INDEX ERROR_INVALID_KERNEL_ARGUMENT_SIZE
        ERROR_INVALID_KERNEL_ATTRIBUTE_VALUE ERROR_INVALID_MODULE_UNLINKED
        ERROR_INVALID_COMMAND_LIST_TYPE ERROR_OVERLAPPING_REGIONS WARNING_ACTION_REQUIRED
        ERROR_INVALID_KERNEL_HANDLE EXT_RTAS_BUILD_RETRY EXT_RTAS_BUILD_DEFERRED
        EXT_ERROR_OPERANDS_INCOMPATIBLE ERROR_SURVIVABILITY_MODE_DETECTED""",
    0x7FF0_0001: """EXP_ERROR_DEVICE_IS_NOT_VERTEX EXP_ERROR_VERTEX_IS_NOT_DEVICE
        EXP_ERROR_REMOTE_DEVICE EXP_ERROR_OPERANDS_INCOMPATIBLE""",
    0x7FFF_FFFE: "ERROR_UNKNOWN",
}
_NAMES = {
    form % number: f"ZE_RESULT_{name}".encode()
    for first, names in _RUNS.items()
    for number, name in enumerate(names.split(), first)
    for form in (b"%x", b"%d")
}
_NUMBER = re.compile(rb"7[0-9a-fA-F]{7}\b|1879\d{6}\b|2[01]\d{8}\b")
# Elsewhere, such a number is an address or a count.
_LEAD = re.compile(
    rb"(?:(?i:error|fail|\brc\b|result|return|level.zero|\bL0\b)|\bzes?[A-Z])[^\r\n]*(?:\W|0x)\Z"
)
_LONGEST_LEAD = 80
_SHAPES = dict.fromkeys(string.hexdigits, "0") | {".": "."}
_TO_SHAPE = bytes(ord(_SHAPES.get(chr(byte), " ")) for byte in range(256))


def name_numbers(text: bytes) -> bytes:
    """The text with the name of each code after its number."""
    # Most text has no number of eight digits, and seeing that is much faster than the pattern.
    return _NUMBER.sub(_with_name, text) if b" 00000000" in text.translate(_TO_SHAPE) else text


def _with_name(number: re.Match[bytes]) -> bytes:
    name, start = _NAMES.get(number[0].lower()), number.start()
    if name and _LEAD.search(number.string, max(start - _LONGEST_LEAD, 0), start):
        return b"%s (%s)" % (number[0], name)
    return number[0]

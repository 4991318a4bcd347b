"""The files that `config` and `hostfile` read. DeepSpeed opens both as plain UTF-8."""

import codecs
import shlex

from ds_xpu.report.findings import Check, fix


def check_encoding(check_id: str, content: bytes, path: str) -> Check | None:
    """A failure if DeepSpeed could not decode the file."""
    name = shlex.quote(path)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in content:
        command = f"iconv -f UTF-16 -t UTF-8 {name} > {name}.utf8 && mv {name}.utf8 {name}"
        summary = "line 1: the file is UTF-16 or binary, and DeepSpeed reads UTF-8."
        return Check(check_id, "fail", summary, fix("Save it as UTF-8:", command))
    try:
        content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        summary = (
            f"line {line}: byte {content[error.start]:#x} is not UTF-8, which DeepSpeed reads."
        )
        return Check(check_id, "fail", summary, "Save the file as UTF-8, or retype that line.")
    return None


def remove_bom(path: str) -> str:
    return fix("Remove the mark:", rf"sed -i '1s/^\xEF\xBB\xBF//' {shlex.quote(path)}")

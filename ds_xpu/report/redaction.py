"""Reports get pasted in public, and they quote logs, errors and files."""

import os
import re

_SECRET_NAME = r"token|secret|password|passwd|credential|api[_-]?key|access[_-]?key"
_SHORTEST_SECRET = 8
_SECRET = re.compile(
    rf"(?P<kept>(?:{_SECRET_NAME})(?:_\w+)?[\"']?(?:\s*=\s*|:\s+|:(?=[\"']))[\"']?"
    r"|--[\w-]*(?:token|password|key)\s+|Bearer\s+)[^\s\"',]+"
    r"|(?<=://)[^\s/@]+(?=@)"
    r"|\b(?:hf_|gh[pousr]_|github_pat_|sk-|AKIA)[\w-]{16,}",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def redact(text: str) -> str:
    """The text without secrets, and without characters that would drive the terminal."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and re.search(_SECRET_NAME, name, re.IGNORECASE):
            text = text.replace(value, "***")
    text = _SECRET.sub(lambda match: (match["kept"] or "") + "***", text)
    return _CONTROL.sub("?", text)

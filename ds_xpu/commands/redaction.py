"""Reports get pasted in public, and they quote logs, errors and files."""

import os
import re

MASK = "***"
_SHORTEST_SECRET = 8
_SECRET_WORD = (
    r"(?:token|secret|pass(?:word|wd|phrase)?|credentials?|auth(?:orization)?|cookie|sig(?:nature)?"
    r"|(?:[a-z][_-]|api|access|secret|private|account)key|[_-]pat|[_-]pwd)(?![a-z])"
)
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s"',&]+)"""
_OURS = "DS_|ZE_|ONEAPI_|CCL_|FI_"
_SCHEME = r"(?:(?:Basic|Bearer|Token|Digest)\s+)?"
_SECRETS = [
    # After its name, in the forms of a shell, JSON, YAML, a header, a URL and a list of arguments.
    rf"""({_SECRET_WORD}(?:_\w{{1,30}})?["']?\s{{0,3}}[=:]\s{{0,3}}{_SCHEME}){_VALUE}""",
    rf"""(--(?:[\w-]{{0,40}}{_SECRET_WORD}|key)(?:["'],\s*|\s+)){_VALUE}""",
    rf"(\bBearer\s+){_VALUE}",
    r"(://)[^\s/@]{1,500}(?=@)",
    r"()\b(?-i:hf_(?!\w*_)|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AKIA|eyJ)[\w.-]{16,}",
]
# In text that could be anything, whatever has the place or the look of a secret.
_SUSPECTS = [
    rf"""((?<!\w)--?[a-z][\w-]{{0,60}}(?:["'],\s*|=)|\s--[a-z][\w-]{{0,60}}\s+)(?![-\d]){_VALUE}""",
    r"(://[^\s?]{1,500}\?)\S+",
    rf"""((?-i:\b(?!{_OURS})[A-Z][A-Z\d_]{{2,60}})(?:=|["']: ))(?!\d+\b){_VALUE}""",
    r"()(?<![a-z\d+])(?!0x)(?=[a-z+]{0,60}\d)(?=[\d+]{0,60}[a-z])[a-z\d+]{20,}=*",
]
_SECRET_VARIABLE = re.compile(_SECRET_WORD, re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def redact(text: str) -> str:
    """The text without secrets, and without characters that would drive the terminal."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_VARIABLE.search(name):
            text = text.replace(value, MASK)
    return _CONTROL.sub("?", _masked(text, _SECRETS))


def redact_foreign(text: str) -> str:
    """For a message that no rule knows. Masking too much of it does less harm than too little."""
    return _masked(redact(text), _SUSPECTS)


def _masked(text: str, patterns: list[str]) -> str:
    for pattern in patterns:
        text = re.sub(pattern, rf"\1{MASK}", text, flags=re.IGNORECASE)
    return text

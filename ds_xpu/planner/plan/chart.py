"""The choices as bars against the card's size, and their parts as a table."""

from itertools import accumulate
from typing import Any

import rich.table
from rich.console import RenderableType
from rich.text import Text

from ds_xpu.commands.findings import GIB, gib

_COLOURS = {
    "weights": "blue",
    "gradients": "cyan",
    "state": "magenta",
    "buckets": "white",
    "activations": "green",
    "logits": "yellow",
}
_CARD_WIDTH = 48
_FULL_WIDTH = 64


def draw(choices: list[dict[str, Any]], card_memory: int) -> list[RenderableType]:
    chart = Text("Choices, best first. ", "bold")
    chart = Text.assemble(chart, f"| is the card's {gib(card_memory)}, and * is the plan.\n")
    table = rich.table.Table(
        box=None, collapse_padding=True, pad_edge=False, header_style="underline"
    )
    for heading in ("GiB", *_COLOURS, "peak", "host", "sent", "tokens/s"):
        table.add_column(heading, justify="right")
    for number, choice in enumerate(choices, 1):
        label = f"*{number}" if choice["chosen"] else str(number)
        verdict = "" if choice["fits"] else " (does not fit)"
        chart.append(
            f"{label:>3} {choice['name']}{verdict}\n    ", "bold" if choice["chosen"] else ""
        )
        chart.append_text(_bar(choice["parts"], card_memory))
        chart.append(f" {gib(choice['peak_bytes'])}\n")
        sizes = (*choice["parts"].values(), choice["peak_bytes"], choice["host_bytes"])
        cells = (f"{size / GIB:.2f}" for size in (*sizes, choice["bytes_sent"]))
        table.add_row(label, *cells, f"{choice['tokens_per_second']:,}")
    for part, colour in _COLOURS.items():
        chart.append(f"{'    ' if part == 'weights' else '  '}{part[0].upper()} {part}", colour)
    return [chart, table]


def _bar(parts: dict[str, int], card_memory: int) -> Text:
    cells: list[tuple[str, str]] = []
    for part, end in zip(parts, accumulate(parts.values()), strict=True):
        length = min(round(end / card_memory * _CARD_WIDTH), _FULL_WIDTH + 1)
        cells += [(part[0].upper(), _COLOURS[part])] * (length - len(cells))
    if len(cells) > _FULL_WIDTH:
        cells[_FULL_WIDTH - 1 :] = [(">", "red")]
    cells += [(".", "dim")] * (_CARD_WIDTH - len(cells))
    cells += [(" ", "")] * (_FULL_WIDTH - len(cells))
    return Text.assemble(*cells[:_CARD_WIDTH], ("|", "bold"), *cells[_CARD_WIDTH:])

"""Results as a table, as JSON and as a plot."""

import json
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.case import COPY, OURS, Result


def print_table(title: str, results: list[Result]) -> None:
    columns = ("case", "ms", "GB/s", "of copy", "temporary bytes", "speed-up over peers")
    table = Table(*columns, title=title, box=box.SIMPLE_HEAD)
    for result in results:
        seconds = result.seconds[OURS]
        table.add_row(
            result.name,
            f"{seconds * 1e3:.3f}",
            f"{result.bytes_moved / seconds / 1e9:.0f}",
            f"{result.share_of_copy:.2f}",
            str(result.temporary_bytes),
            ", ".join(f"{ratio:.2f}x {peer}" for peer, ratio in result.speedups.items()),
        )
    if results:
        Console(width=130).print(table)


def print_figures(figures: dict[str, float]) -> None:
    for name, value in figures.items():
        print(f"{value:9.3f}  {name}", flush=True)


def write_json(
    path: Path, machine: dict[str, object], results: list[Result], figures: dict[str, float]
) -> None:
    cases = [
        {**asdict(result), "share_of_copy": result.share_of_copy, "speedups": result.speedups}
        for result in results
    ]
    path.write_text(json.dumps({**machine, "cases": cases, "figures": figures}, indent=1) + "\n")


def write_plot(path: Path, title: str, results: list[Result]) -> None:
    figure = Figure(figsize=(8, 1.5 + 0.2 * len(results)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(results)), [result.share_of_copy for result in results], label=OURS)
    peers = dict.fromkeys(peer for result in results for peer in result.speedups)
    for number, peer in enumerate(peers, 1):
        rows = [row for row, result in enumerate(results) if peer in result.seconds]
        shares = [results[row].seconds[COPY] / results[row].seconds[peer] for row in rows]
        axes.plot(shares, rows, "d", color=f"C{number}", markeredgecolor="black", label=peer)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [result.name for result in results], fontsize=8)
    axes.set(xlabel="share of a plain copy's bandwidth", title=title, ylim=(len(results), -1))
    figure.legend(loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)

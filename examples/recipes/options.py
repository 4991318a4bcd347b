"""The command line: the recipes' own options, and TRL's."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser
from trl import SFTConfig


def options_parser(description: str | None) -> argparse.ArgumentParser:
    epilog = "Any field of TRL's SFTConfig is an option too, as in --max_steps 100."
    parser = argparse.ArgumentParser(description=description, epilog=epilog, allow_abbrev=False)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    add("--data", help="a file, a folder or a Hub name (default: Python's language reference)")
    add("--output_dir", type=Path, required=True, help="for checkpoints and the result")
    add("--resume", action="store_true", help="go on from the last checkpoint in --output_dir")
    add("--held_out", type=_share, default=0.05, help="the share of records kept for evaluation")
    return parser


def given_to_trl(words: list[str]) -> dict[str, Any]:
    """Only the fields that the user set."""
    unset = object()
    found = argparse.Namespace(**{each.name: unset for each in fields(SFTConfig)})
    HfArgumentParser(SFTConfig).parse_args(words, found)  # type: ignore[arg-type]
    return {name: value for name, value in vars(found).items() if value is not unset}


def _share(text: str) -> float:
    if not 0 <= (share := float(text)) < 1:
        raise argparse.ArgumentTypeError(f"it is {text}, but must be from 0 to below 1")
    return share

"""The `trl sft` command that runs a plan on the user's data."""

import glob
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from ds_xpu import settings
from ds_xpu.commands.findings import UsageError
from ds_xpu.planner.config.job import Job
from ds_xpu.planner.plan import launch

_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **{".csv": "csv", ".parquet": "parquet", ".arrow": "arrow", ".txt": "text"},
}


def check(job: Job) -> None:
    """Before the work starts."""
    assert job.model and job.data
    path = Path(job.data).expanduser()
    if Path(job.model).expanduser().is_file():
        raise UsageError("--data trains the model, so give its name or folder, not its config.json")
    if path.is_file() and path.suffix.lower() not in _READERS:
        raise UsageError(f"TRL reads {', '.join(_READERS)} files, and {job.data} is none of them")
    is_a_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", job.data) and path.suffix.lower() not in _READERS
    if not (path.exists() or is_a_name):
        raise UsageError(f"--data {job.data} is no file, folder or name on the Hub")


def command(job: Job, choice: dict[str, Any], facts: dict[str, Any], path: str | None) -> list[str]:
    assert job.model and job.data
    start = ["trl", "sft", "--nproc_per_node", str(job.gpus)]
    if job.gpus_on_a_node != job.gpus:
        start = [*launch.launcher(job), "--module", "trl.scripts.sft"]
    # Trainer takes a config's text in place of its path.
    config = path or json.dumps(facts["config"], separators=(",", ":"))
    words = [
        *start,
        *("--model_name_or_path", _located(job.model), "--dtype", "bfloat16"),
        *_data_arguments(job.data),
        *("--max_length", str(facts["seq_len"]), "--output_dir", "tuned"),
        *launch.trainer_arguments(choice, facts, config),
    ]
    if rank := choice["lora_rank"]:
        words += ["--use_peft", "true", "--lora_r", str(rank), "--lora_alpha", str(2 * rank)]
        words += ["--lora_target_modules", "all-linear", "--learning_rate", "2e-4"]
    return words


def _located(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


def _data_arguments(data: str) -> list[str]:
    """TRL's command line takes a folder or a name. One file has to be named in a config."""
    path = Path(_located(data))
    if not path.is_file():
        return ["--dataset_name", _located(data)]
    entry = {"path": _READERS[path.suffix.lower()], "data_files": glob.escape(str(path))}
    text = json.dumps({"datasets": [entry]}, ensure_ascii=False).encode()  # JSON is YAML too
    config = settings.cache_dir() / f"data-{hashlib.sha256(text).hexdigest()[:16]}.yaml"
    config.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    config.write_bytes(text)
    return ["--config", str(config)]

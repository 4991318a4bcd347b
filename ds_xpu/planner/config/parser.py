"""Run DeepSpeed's parser as a job of a given size would."""

from deepspeed.runtime.config import DeepSpeedConfig
from pydantic import ValidationError

from ds_xpu.commands.findings import Check, count
from ds_xpu.planner.config import blame
from ds_xpu.planner.config.job import Job
from ds_xpu.planner.config.schema import MODELS
from ds_xpu.planner.config.source import Config, edited

_TOTAL = "train_batch_size"
_MICRO = "train_micro_batch_size_per_gpu"
_STEPS = "gradient_accumulation_steps"


class Parsed(DeepSpeedConfig):
    def _configure_train_batch_size(self) -> None:
        """DeepSpeed's arithmetic needs a running job's size, so `check_batch` does it later."""
        self._batch_as_given = [getattr(self, key) for key in (_TOTAL, _MICRO, _STEPS)]
        self.train_micro_batch_size_per_gpu = self.gradient_accumulation_steps = 1

    def settle_batch(self, data_parallel_size: int) -> None:
        """Work out the micro batch and the accumulation steps, once `check_batch` has passed."""
        total, micro, steps = self._batch_as_given
        share = (total or 0) // data_parallel_size
        self.train_micro_batch_size_per_gpu = micro or max(share // (steps or 1), 1)
        self.gradient_accumulation_steps = steps or max(
            share // self.train_micro_batch_size_per_gpu, 1
        )


def parse(config: Config) -> tuple[Parsed | None, list[Check]]:
    """For a config whose "auto" values are filled in."""
    try:
        return _parse(config), []
    except ValidationError as error:
        section = next(
            (name for name, m in MODELS.items() if m.__name__ == error.title), error.title
        )
        return None, [
            _refusal(f"{'.'.join(map(str, [section, *fault['loc']]))}: {fault['msg']}")
            for fault in error.errors()
        ]
    except Exception as error:  # it raises whatever a bad value happens to cause
        reason = str(error) or type(error).__name__
        needed = blame.needed_settings(config, lambda smaller: _fails_with(smaller, reason))
        return None, [_refusal(reason, blame.advice(needed))]


def _parse(config: Config) -> Parsed:
    # DeepSpeed refuses this from inside its parser, where `needs` could not say what to use.
    return Parsed(edited(config, {"aio.use_gds": None}))


def _fails_with(config: Config, reason: str) -> bool:
    try:
        _parse(config)
    except Exception as error:
        return reason == (str(error) or type(error).__name__)
    return False


def replicas(config: Config, parsed: Parsed, job: Job) -> int | None:
    """The data-parallel size: how many copies of the model the job's devices hold."""
    splits = (
        parsed.tensor_parallel_config.autotp_size,
        config.get("sequence_parallel_size"),
        parsed.pipeline["stages"],
    )
    size = job.gpus
    for split in splits:
        if size and isinstance(split, int) and split > 1:
            size = max(size // split, 1)
    return size


def check_batch(config: Config, data_parallel_size: int | None) -> Check:
    given = {key: config[key] for key in (_TOTAL, _MICRO, _STEPS) if config.get(key) is not None}
    numbers = {key: value for key, value in given.items() if value != "auto"}
    for key, value in numbers.items():
        if type(value) is not int or value < 1:
            summary = f"{key} is {value!r}, not a whole number above 0."
            return Check("config.batch", "fail", summary, "Give it one.")
    if _TOTAL not in given and _MICRO not in given:
        summary = f"DeepSpeed needs {_MICRO} or {_TOTAL}."
        return Check("config.batch", "fail", summary, f'Add "{_MICRO}": 1, or "auto" for Trainer.')
    if _TOTAL not in numbers:
        return Check("config.batch", "ok", "The batch size follows from the number of devices.")

    total, per_device = numbers[_TOTAL], numbers.get(_MICRO, 1) * numbers.get(_STEPS, 1)
    per_step = per_device * (data_parallel_size or 1)
    fully_given = len(numbers) == 3
    if total % per_step or (fully_given and data_parallel_size and total != per_step):
        factors = [f"{key} {numbers[key]}" for key in (_MICRO, _STEPS) if key in numbers]
        factors += [count(data_parallel_size, "device")] if data_parallel_size else []
        relation = "" if fully_given and data_parallel_size else "a multiple of "
        summary = f"{_TOTAL} {total} is not {relation}{' x '.join(factors)}."
        advice = f"Set {_MICRO} and remove {_TOTAL}, which DeepSpeed then works out."
        return Check("config.batch", "fail", summary, advice)
    only = f", on {count(total // per_device, 'device')} and no other number" if fully_given else ""
    return Check("config.batch", "ok", f"{total} samples a step{only}.")


def _refusal(reason: str, advice: str = "Change that setting, and check again.") -> Check:
    summary = f"DeepSpeed refuses the config: {' '.join(reason.split())}"
    return Check("config.parser", "fail", summary, advice)

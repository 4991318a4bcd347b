"""Where `integrations/cuda` takes hold. None of these places has an extension point."""

from collections.abc import Callable
from pkgutil import resolve_name

from ds_xpu import settings
from ds_xpu.integrations.cuda import SWITCH
from ds_xpu.patches import Patch


def _calling(*names: str) -> Callable[[], None]:
    def apply() -> None:
        for function in [resolve_name(f"ds_xpu.integrations.cuda.{name}") for name in names]:
            try:
                function()
            except (ImportError, AttributeError) as error:
                if len(names) == 1:
                    raise  # the registry says that the stock code runs, as it then does
                raise RuntimeError(f"{SWITCH} cannot map this torch: {error}") from error

    return apply


def _has_no_xpus() -> str | None:
    return "host devices are in use" if settings.host_devices() else None


def _is_off() -> str | None:
    return _has_no_xpus() if settings.flag(SWITCH) else f"{SWITCH} is not set"


ERRORS = Patch(
    name="cuda_errors",
    reason="torch's errors for a script that asks for CUDA name no cure.",
    replaces=("torch.cuda:_lazy_init", "torch.serialization:_validate_device"),
    apply=_calling("refusals:name_the_switch"),
    after="torch",
    unneeded=_has_no_xpus,
)
DEVICES = Patch(
    name="cuda_devices",
    reason="A script that was written for CUDA names it in devices, calls and backends.",
    replaces=("torch:device", "torch:cuda", "torch.utils._device:_device_constructors"),
    apply=_calling(
        "visible:install",
        "devices:install",
        "namespace:install",
        "services:install",
        "refusals:refuse_nvidias_modules",
    ),
    after="torch",
    unneeded=_is_off,
)
COMPILER = Patch(
    name="cuda_compiler",
    reason="A compiled function would find that its device is not CUDA, and take another branch.",
    replaces=("torch._dynamo.symbolic_convert:InstructionTranslatorBase._load_attr",),
    apply=_calling("compiler:install"),
    after="torch._dynamo",
    unneeded=_is_off,
)
EXTENSIONS = Patch(
    name="cuda_extensions",
    reason="Building a CUDA extension asks for CUDA_HOME, which would not help.",
    replaces=("torch.utils.cpp_extension:_join_cuda_home",),
    apply=_calling("refusals:refuse_extensions"),
    after="torch.utils.cpp_extension",
    unneeded=_is_off,
)
ARGUMENTS = Patch(
    name="cuda_arguments",
    reason="Trainer refuses tf32 and nccl on an XPU.",
    replaces=("transformers.training_args:TrainingArguments.__post_init__",),
    apply=_calling("hugging_face:map_training_arguments"),
    after="transformers.training_args",
    unneeded=_is_off,
)
ATTENTION = Patch(
    name="cuda_attention",
    reason="Transformers refuses flash_attention_2 where it has no kernel.",
    replaces=("transformers.modeling_utils:PreTrainedModel._check_and_adjust_attn_implementation",),
    apply=_calling("hugging_face:map_attention"),
    after="transformers.modeling_utils",
    unneeded=_is_off,
)

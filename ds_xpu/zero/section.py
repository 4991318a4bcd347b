"""The config's "ds_xpu" section, for what DeepSpeed has no key. Stock DeepSpeed ignores it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

NAME = "ds_xpu"
Format = Literal["int8", "nf4"]


def _as_typed(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    # The model's matrices are frozen and encoded as `zero.Init` makes them.
    frozen_base: Annotated[Format | None, BeforeValidator(_as_typed)] = None
    # Under `offload_param`, this much of each rank's frozen weights stays on its card.
    frozen_bytes_on_card: int = Field(0, ge=0)
    # Each MLP takes this many tokens at a time, and is recomputed in the backward pass.
    mlp_tile_tokens: int | None = Field(None, gt=0)


def section_of(config: Any) -> Section:
    """Of a DeepSpeedConfig."""
    try:
        section = Section.model_validate(config._param_dict.get(NAME, {}))
    except ValidationError as error:
        (first, *_) = error.errors()
        key = ".".join([NAME, *map(str, first["loc"])])
        known = ", ".join(Section.model_fields)
        raise ValueError(f"{key} in the config: {first['msg']}. The keys are {known}.") from None
    if section.frozen_base and not encodes_frozen(config):
        raise ValueError(
            f"{NAME}.frozen_base needs ZeRO stage 3 and zero_quantized_nontrainable_weights."
        )
    return section


def encodes_frozen(config: Any) -> bool:
    return config.zero_config.stage == 3 and config.zero_config.zero_quantized_nontrainable_weights

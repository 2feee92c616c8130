"""What every model's config does: check its fields, and say which file a bad value came from."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from kinetrope._checks import check_type
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.models.scales import check_quantisation

# Far above any published model, and low enough that laying one out takes seconds and its shapes fit 64 bits.
MAX_LAYERS = 1024
MAX_SIZE = 1 << 20

# The types of fields, for `validate`. A number must be finite in float32.
Layers = Annotated[int, Meta(ge=1, le=MAX_LAYERS)]
Size = Annotated[int, Meta(ge=1, le=MAX_SIZE)]
Count = Annotated[int, Meta(ge=0, le=MAX_SIZE)]
Limit = Annotated[int, Meta(ge=1, lt=2**31)]
Index = Annotated[int, Meta(ge=0, lt=2**31)]
Finite = Annotated[float, Meta(gt=-1e38, lt=1e38)]
Positive = Annotated[float, Meta(gt=0, lt=1e38)]
NonNegative = Annotated[float, Meta(ge=0, lt=1e38)]

# Keys for bookkeeping and training, which change no result.
_INERT = re.compile(
    r"^_|dropout|_token_ids?$|dtype$|_version$|^(architectures|auto_map|use_cache|initializer_range|return_dict)$"
    r"|^(output_(attentions|hidden_states|router_logits)|id2label|label2id|model_type|(.*_)?processor_(class|type))$"
    r"|^(chunk_size_feed_forward|is_encoder_decoder|problem_type)$"
    r"|(^|_)(lr|learning_rate|batch_size|epochs?|warmup|optimi[sz]er|opt|loss|ema|wandb|checkpointing|train(ing)?)(_|$)"
)

Config = TypeVar("Config")


def checked(name: str, value: Any, kind: Any) -> Any:
    """`value`, if msgspec finds it to be of this type. A list comes back as a tuple."""
    if isinstance(value := _plain(value), set | frozenset):  # which msgspec would take for a tuple
        raise TypeError(f"{name}: a set has no order, got {value!r:.80}")
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        expected, _, place = str(error).replace("`", "").partition(" - at $")
        expected, of_another_type, _ = expected.partition(", got ")
        fault = TypeError if of_another_type and "length" not in expected else ValueError
        raise fault(f"{name}{place}: {expected.replace('Expected', 'expected')}, got {value!r:.80}") from None
    return value


def validate(config: Any) -> None:
    """Holds a frozen dataclass's fields to their annotations. One whose default is None may be None."""
    # The fields that a user's subclass adds are its own business.
    ours = next(cls for cls in type(config).__mro__ if cls.__module__.startswith("kinetrope."))
    for field in fields(ours):
        value = getattr(config, field.name)
        if value is not None or field.default is not None:
            object.__setattr__(config, field.name, checked(field.name, value, field.type))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(float(item) if isinstance(item, float) else item for item in value)
    return float(value) if isinstance(value, float) else value  # msgspec refuses NumPy's float64


def check_heads(config: Any, width_field: str, heads_field: str) -> None:
    """That the width makes heads of a size that the ops take."""
    width, heads = getattr(config, width_field), getattr(config, heads_field)
    if width % (8 * heads) or width // heads > 256:
        raise ValueError(f"{width_field} / {heads_field} must be a multiple of 8 up to 256, got {width} / {heads}")


def check_divides(config: Any, part_field: str, whole_field: str) -> None:
    part, whole = getattr(config, part_field), getattr(config, whole_field)
    if whole % part:
        raise ValueError(f"{part_field} must divide {whole_field}, {whole}, got {part}")


def from_file(model: str, kind: type[Config], values: Mapping[str, Any], others: Iterable[str] = ()) -> Config:
    """The dataclass `kind` with a file's values. `others` are the keys, besides its fields, that the file may have."""
    refuse_unknown(model, values, kind, others)
    names = getattr(kind, "__dataclass_fields__", ())
    return kind(**{name: value for name, value in values.items() if name in names})


def refuse_unknown(model: str, values: Mapping[str, Any], kind: Any, others: Iterable[str] = ()) -> None:
    """A new variant of a model often differs by one key, and would otherwise load well and compute something else."""
    known = {*getattr(kind, "__dataclass_fields__", ()), *others, "quantization_config"}
    found = [key for key, value in values.items() if key not in known and value is not None]
    if unknown := [f"{key!r:.60}" for key in found if not _INERT.search(str(key))]:
        more = f" and {len(unknown) - 20} more" * (len(unknown) > 20)
        raise ValueError(
            f"Kinetrope's {model} does not know the config's {', '.join(unknown[:20])}{more}, which could change the "
            "result. If you know that it does not, remove it from a local copy of the config"
        )


def section(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """A nested mapping, which is empty if the key is absent or null."""
    found = values.get(key) or {}
    check_type(key, found, Mapping, "be a mapping")
    return found


def read_config(
    checkpoint: Checkpoint, parse: Callable[[Mapping[str, Any]], Config], filename: str = "config.json"
) -> Config:
    values = checkpoint.config(filename)
    try:
        check_quantisation(section(values, "quantization_config"))
        return parse(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{filename} of {checkpoint.name}: {error}") from None


def published_config(name: str, published: Mapping[str, Config], filename: str = "config.json") -> Config | None:
    """For random weights, which need no download: the config known by this hub name, or None if it names a folder."""
    if os.path.exists(os.path.expanduser(name)):
        return None
    for known, config in published.items():
        if name.lower() == known.lower():  # as the hub compares them
            return config
    raise ValueError(
        f"there is no folder {name!r}. With random weights, name a folder that has a {filename}, "
        f"{' or '.join(published)}"
    )

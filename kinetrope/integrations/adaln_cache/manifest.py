"""What a sidecar says of itself."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from kinetrope._checks import check_choice
from kinetrope.integrations.adaln_cache.digests import canonical_json
from kinetrope.integrations.adaln_cache.layout import PAYLOAD, Architecture, some
from kinetrope.integrations.adaln_cache.numerics import differences
from kinetrope.integrations.adaln_cache.schedule import VARIANTS, AdaLNSchedule

FORMAT_VERSION = "4"


@dataclass(frozen=True)
class Manifest:
    architecture: Architecture
    model_variant: str
    schedule: AdaLNSchedule
    adapter_sha256: str | None
    weights: dict[str, str]
    payload: dict[str, str]
    math: dict[str, Any]

    def metadata(self) -> dict[str, str]:
        return {"format_version": FORMAT_VERSION, "manifest": canonical_json(asdict(self))}


def parse_manifest(
    metadata: Mapping[str, str], tensors: Collection[str], architecture: Architecture | None, variant: str | None
) -> Manifest:
    """The checks that need only a file's header, in the format's order. The last two arguments are the model's."""
    values = _read_json(metadata)
    check_keys("its manifest", values, [field.name for field in fields(Manifest)])
    for key in ("architecture", "schedule", "weights", "payload", "math"):
        if not isinstance(values[key], dict):
            raise ValueError(f"its manifest's {key} must be an object, got {values[key]!r:.40}")

    values["architecture"] = _parse(Architecture, "architecture", values)
    check_choice("its model_variant", values["model_variant"], VARIANTS)
    if architecture is not None:
        check_architecture(values["architecture"], architecture)
    if variant not in (None, values["model_variant"]):
        raise ValueError(f"it is for the {values['model_variant']} variant, and the model is {variant}")

    values["schedule"] = _parse(AdaLNSchedule, "schedule", values)
    manifest = Manifest(**values)
    if manifest.schedule.variant != manifest.model_variant:
        raise ValueError(f"its mode {manifest.schedule.mode} does not belong to its variant {manifest.model_variant}")

    check_keys("its list of weights", manifest.weights, manifest.architecture.inputs())
    check_keys("its list of tensors", tensors, PAYLOAD)
    check_keys("its manifest's payload", manifest.payload, PAYLOAD)
    adapter = {} if manifest.adapter_sha256 is None else {"the adapter": manifest.adapter_sha256}
    for name, digest in (manifest.weights | manifest.payload | adapter).items():
        if not isinstance(digest, str) or not re.fullmatch("[0-9a-f]{64}", digest):
            raise ValueError(f"the digest of {name} must be 64 lower-case hex characters, got {digest!r:.80}")
    return manifest


def check_architecture(stored: Architecture, wanted: Architecture) -> None:
    if changed := differences(asdict(stored), asdict(wanted), "in the model"):
        raise ValueError(f"it is for another architecture: {changed}")


def check_keys(what: str, found: Collection[str], expected: Collection[str]) -> None:
    if missing := [key for key in expected if key not in found]:
        raise ValueError(f"{what} lacks {some(missing)}")
    if extra := [f"{key!r:.80}" for key in found if key not in expected]:
        raise ValueError(f"{what} has an unexpected {some(extra)}")


def _read_json(metadata: Mapping[str, str]) -> dict[str, Any]:
    if "format_version" not in metadata:
        raise ValueError("it has no format_version, so it is not an AdaLN sidecar")
    if metadata["format_version"] != FORMAT_VERSION:
        raise ValueError(f"its format_version is {metadata['format_version']!r:.40}, and only '4' can be read")
    if "manifest" not in metadata:
        raise ValueError("it has no manifest")
    try:
        values = json.loads(metadata["manifest"])
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its manifest is not JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"its manifest must be an object, got {values!r:.40}")
    return values


def _parse(cls: Any, key: str, values: Mapping[str, Any]) -> Any:
    check_keys(f"its {key}", values[key], [field.name for field in fields(cls)])
    try:
        return cls(**values[key])
    except (TypeError, ValueError) as error:
        raise ValueError(f"its {key} is invalid: {error}") from None

"""Where each of our tensors is in a published checkpoint, whose experts are apart, or merged by layer."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, product

from torch import Tensor

from kinetrope.models.checkpoint import Share, Tensors, check_names
from kinetrope.models.llada2.config import LLaDA2Config, sparse_layers


def hub_names(name: str) -> list[str]:
    """The hub's tensors whose rows, stacked, make one of ours."""
    name = name if name.startswith("lm_head") else f"model.{name}"
    return [name.replace("gate_up_proj", part) for part in ("gate_proj", "up_proj")] if "gate_up" in name else [name]


def expert_names(layer: int, expert: int) -> list[str]:
    """In the order of `weights_of`."""
    return [f"layers.{layer}.mlp.experts.{expert}.{part}.weight" for part in ("gate_up_proj", "down_proj")]


def every_expert(config: LLaDA2Config) -> Iterator[tuple[int, int]]:
    return product(sparse_layers(config), range(config.num_experts))


def check_complete(tensors: Tensors, config: LLaDA2Config, others: Iterable[str]) -> None:
    """The index before tens of GiB are downloaded, and then every shard's header before they are read."""
    ours = chain(others, chain.from_iterable(expert_names(*where) for where in every_expert(config)))
    experts: dict[str, int | None] = {}
    for name in chain.from_iterable(map(hub_names, ours)):
        stored, expert = _stored_as(tensors, name)
        experts[stored] = expert
        if stored not in tensors:  # at once, since a wrong config can ask for a billion
            raise ValueError(f"the checkpoint has no tensor {name!r}: is it of another model?")
    check_names("LLaDA2 with this config", (), set(tensors) - set(experts))
    for stored, expert in experts.items():
        shape = tensors.shape(stored)
        if expert is not None and (len(shape) != 3 or shape[0] != config.num_experts):
            raise ValueError(
                f"{stored} is {list(shape)} in the checkpoint, but must stack {config.num_experts} matrices"
            )


def fetch(tensors: Tensors, name: str) -> Tensor:
    names, experts = zip(*(_stored_as(tensors, each) for each in hub_names(name)), strict=True)
    if experts[0] is None:
        return tensors.stacked(names)
    one = Share(0, tensors.shape(names[0])[0], experts[0], experts[0] + 1)
    return tensors.stacked(names, one).flatten(0, 1)


def _stored_as(tensors: Tensors, name: str) -> tuple[str, int | None]:
    """The stored name and, if that merges a layer's experts, which of them this is."""
    found = None if name in tensors else re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", name)
    if found and (merged := f"{found[1]}.{found[3]}") in tensors:
        return merged, int(found[2])
    return name, None

"""Tiny weights under H3's native names, and ways to store and to damage their sidecars."""

import json

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from kinetrope.integrations.adaln_cache import AdaLNSchedule, AdaLNSidecar
from kinetrope.integrations.adaln_cache.layout import Architecture
from kinetrope.integrations.adaln_cache.tables import embed, tensor_digest

CONFIG = {"num_layers": 2, "hidden_size": 4, "timestep_input_dim": 8, "time_embed_hidden_size": 6, "time_embed_dim": 10}
SCHEDULE = AdaLNSchedule("fl2va", 3)
BLOCK, FINAL = "blocks.1.adaln_proj.linear", "final_layer.adaln_proj.linear"


def weights(**changes):
    """From integers, so that they are the same under every version of torch."""
    found = {}
    for place, (name, entry) in enumerate(Architecture(**CONFIG | changes).inputs().items()):
        steps = torch.arange(entry.nbytes // entry.dtype.itemsize) + 7 * place
        found[name] = ((steps * steps % 61 - 30) / 64).to(entry.dtype).view(entry.shape)
    return found


def checkpoint(folder, tensors=None, config=CONFIG):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights() if tensors is None else tensors, folder / "model.safetensors")
    return folder


def build(path, tensors=None, schedule=SCHEDULE, **options):
    return AdaLNSidecar.build(weights() if tensors is None else tensors, path, schedule, config=CONFIG, **options)


def rewrite(source, target, manifest=None, tensors=None, metadata=None, digests=True):
    """A copy, after each given function has changed its part in place. Tensors get fresh digests by default."""
    payload = {name: tensor.clone() for name, tensor in load_file(source).items()}
    with safe_open(source, "pt") as file:
        stored = file.metadata()
    values = json.loads(stored["manifest"])
    if tensors:
        tensors(payload)
        if digests:
            values["payload"] |= {name: tensor_digest(payload[name]) for name in values["payload"].keys() & payload}
    if manifest:
        manifest(values)
    stored["manifest"] = json.dumps(values)
    if metadata:
        metadata(stored)
    save_file(payload, target, stored)
    return target


class Native(nn.Module):
    """Only the cache's inputs, as a model of one's own would hold and use them."""

    def __init__(self, tensors=None):
        super().__init__()
        for name, tensor in (weights() if tensors is None else tensors).items():
            *path, part = name.split(".")
            owner = self
            for step in path:
                if not hasattr(owner, step):
                    owner.add_module(step, nn.Linear(1, 1) if step == path[-1] else nn.Module())
                owner = getattr(owner, step)
            setattr(owner, part, nn.Parameter(tensor))

    def embed(self, plan):
        return embed(torch.tensor(plan), dict(self.named_parameters()))

    def compute(self, name, embedding):
        return self.get_submodule(name)(F.silu(embedding).to(self.get_submodule(name).weight.dtype))

    def cached(self, cache, plan, name=BLOCK):
        embedding = self.embed(plan)
        cache.prepare(embedding)
        return cache.project(name, self.get_submodule(name), embedding, lambda: self.compute(name, embedding))

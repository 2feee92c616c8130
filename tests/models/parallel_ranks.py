"""What each process of `test_parallel.py` runs. With a mesh of None, the same functions give the one-process result."""

import sys
import time
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import kinetrope
from kinetrope.models import CausalWan, NaViT, NaViTConfig, checkpoint
from kinetrope.models.parallel import shard
from kinetrope.pipelines import CausalWanLoop
from kinetrope.runtime.launch import poisoning, recording
from tests.models.causal_wan import tiny

NAVIT = {
    "hidden_size": 48,
    "num_attention_heads": 6,
    "intermediate_size": 30,
    "num_hidden_layers": 2,
    "patch_size": 2,
    "pos_emb_height": 4,
    "pos_emb_width": 4,
}
WAN = {**tiny.SIZES, "dim": 48, "num_heads": 6, "model_type": "i2v"}


def sharded(model, mesh):
    return model if mesh is None else shard(model, mesh)


def visions():
    return [torch.randn(3, 12, 8), torch.randn(4, 3, 4, 4)]


def calls(model, blocks, run=None):
    state, conditioning = model.new_state(2, sink=1), model.condition(**tiny.prompt(model.config, 2))
    outputs = []
    for commit in (True, False) * blocks:
        given = tiny.inputs(model.config, 2, acting=not commit)
        outputs.append((model if run is None else run)(**given, conditioning=conditioning, state=state, commit=commit))
    return outputs


@contextmanager
def all_reduces():
    """The shapes of those that are made, filled in on leaving."""
    shapes = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        yield shapes
    shapes.extend(tuple(event.input_shapes[0]) for event in profile.events() if event.name.startswith("gloo:"))


def wan_calls(folder, mesh):
    return calls(CausalWan.from_pretrained(folder / "wan", mesh=mesh), blocks=4)


def wan_loop(folder, mesh):
    with torch.inference_mode():
        model = CausalWan.from_pretrained(folder / "wan", mesh=mesh)
        context, negative = tiny.prompt(model.config, 2)["context"].split(1)
        loop = CausalWanLoop(model, negative, steps=2)
        return [loop.step(**tiny.observe(loop, model.config, context)) for _ in range(3)]


def wan_with_an_odd_mlp(folder, mesh):
    return calls(sharded(tiny.model(dim=48, num_heads=6, ffn_dim=37, qk_norm=False), mesh), blocks=1)


def inputs_that_require_grad(folder, mesh):
    """As an encoder's outputs do, outside `no_grad`."""
    wan, tower = sharded(tiny.model(dim=48, num_heads=6), mesh), NaViT.from_pretrained(folder / "navit", mesh=mesh)
    given, context, image = tiny.inputs(wan.config), tiny.prompt(wan.config)["context"], visions()[0]
    leaves = [leaf.requires_grad_() for leaf in (given["latents"], context, image)]
    outputs = *wan(**given, conditioning=wan.condition(context), state=wan.new_state()), tower([image])
    return torch.autograd.grad(outputs, leaves, [torch.randn_like(output) for output in outputs])


def navit(folder, mesh):
    model = NaViT.from_pretrained(folder / "navit", mesh=mesh, projection=True)
    return model.project(model(visions()))


def navit_with_fused_weights(folder, mesh):
    return NaViT.from_pretrained(folder / "navit-vllm", mesh=mesh)(visions())


def navit_with_an_odd_mlp(folder, mesh):
    return sharded(NaViT(NaViTConfig(**NAVIT, projector_hidden_size=19)), mesh)(visions())


def on_the_kernels(folder, mesh):
    wan = sharded(tiny.model(dim=48, num_heads=6, num_layers=1), mesh)
    tower = NaViT.from_pretrained(folder / "navit", mesh=mesh)
    with kinetrope.backend("torch" if mesh is None else "triton"), poisoning(), recording() as launched:
        outputs = calls(wan, blocks=1), tower(visions()), inputs_that_require_grad(folder, mesh)
    assert mesh is None or {"rope_kernel", "adaln_kernel"} <= {launch.name for launch in launched}
    return outputs


def compiled(folder, mesh):
    from torch._dynamo.testing import CompileCounterWithBackend

    model, counter = (
        sharded(tiny.model(dim=48, num_heads=6, num_layers=1), mesh),
        CompileCounterWithBackend("aot_eager"),
    )
    outputs = calls(model, 3, None if mesh is None else torch.compile(model, fullgraph=True, backend=counter))
    assert mesh is None or counter.frame_count == 2
    return outputs


def costs(folder, mesh):
    """What a rank reads, holds and sends."""
    whole, read = [], checkpoint._Safetensors.read

    def noting(file, name, share=None):
        whole.extend([name] if share is None else [])
        return read(file, name, share)

    with patch.object(checkpoint._Safetensors, "read", noting):
        model = CausalWan.from_pretrained(folder / "wan", mesh=mesh)
        NaViT.from_pretrained(folder / "navit", mesh=mesh)
    state, conditioning = model.new_state(), model.condition(**tiny.prompt(model.config))
    with all_reduces() as shapes:
        model(**tiny.inputs(model.config), conditioning=conditioning, state=state)
    held = {name: getattr(weight, "_local_tensor", weight) for name, weight in model.state_dict().items()}
    return {
        "read whole": whole,
        "held": {name: weight.untyped_storage().nbytes() for name, weight in held.items()},
        "cache": state.nbytes,
        "sent": dict(Counter(shapes)),
    }


def messages_of(*calls):
    messages = []
    for call in calls:
        try:
            call()
        except (TypeError, ValueError) as error:
            messages.append(str(error))
    return messages


def refusals(folder, mesh):
    whole = tiny.model(dim=48, num_heads=6)
    early = {"state": whole.new_state(), "conditioning": whole.condition(**tiny.prompt(whole.config))}
    return messages_of(
        lambda: CausalWan.from_pretrained(folder / "five-heads", mesh=mesh),
        lambda: shard(NaViT(NaViTConfig(hidden_size=40, num_attention_heads=5), device="meta"), mesh),
        lambda: shard(shard(whole, mesh), mesh),
        lambda: whole(**tiny.inputs(whole.config), **early),
        lambda: whole(**tiny.inputs(whole.config), **early | {"state": whole.new_state()}),
        lambda: shard(torch.nn.Linear(2, 2), mesh),
    )


def run(name, folder, mesh):
    torch.manual_seed(1)
    return globals()[name](folder, mesh)


def main(run):
    folder, results, rank, ranks, *names = sys.argv[1:]
    torch.set_num_threads(1)
    store = dist.FileStore(f"{results}/store", int(ranks))
    dist.init_process_group("gloo", store=store, rank=int(rank), world_size=int(ranks), timeout=timedelta(seconds=120))
    mesh = init_device_mesh("cpu", (int(ranks),))
    torch.save({name: run(name, Path(folder), mesh) for name in names}, f"{results}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.2)  # as the package does under torchrun


if __name__ == "__main__":
    main(run)

"""What each process of `test_tokens.py` runs. With a mesh of None, the same functions give the one-process result.

There are 6 heads of keys, and no pass has a number of tokens that 2 or 3 divides, but for two frames.
"""

import pickle
from collections import Counter

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import kinetrope
from kinetrope.models import TAEHV, CausalWan, NaViT, NaViTConfig, Waypoint, shard
from kinetrope.pipelines import Snapshot, VideoSettings, VideoStream, WorldPool
from kinetrope.pipelines.graphs import Graphs
from kinetrope.runtime.launch import poisoning, recording
from tests.models import parallel_ranks
from tests.models.causal_wan import tiny
from tests.models.waypoint import tiny as tiny_world
from tests.pipelines import fake_cuda

FRAME = (2, 10)
WAN = {"dim": 96, "num_heads": 6, "frame_seqlen": 5}
VIDEO = {**WAN, "in_dim": 3, "num_action_per_block": 0}
SETTINGS = VideoSettings(chunk_frames=1, window=4, sink=1, steps=(1000, 500), latent_size=FRAME)
WORLD = {"d_model": 192, "n_heads": 12, "n_kv_heads": 6, "height": 1, "width": 5, "tokens_per_frame": 5}


def split(model, mesh):
    return model if mesh is None else shard(model, mesh, split="tokens")


def robot(config, acting):
    return tiny.inputs(config, 2, 1, acting) | {
        name: torch.randn(2, n, 1, *FRAME) for name, n in (("latents", 3), ("y", 2))
    }


def dreamzero(folder, mesh, run=None, **changes):
    model = split(tiny.model(**WAN | changes), mesh)
    state, conditioning = model.new_state(2, sink=1, move_sinks=True), model.condition(**tiny.prompt(model.config, 2))
    run = model if run is None else run(model)
    commits = (True, False) * (2 if changes else 6)
    return [
        run(**robot(model.config, not commit), conditioning=conditioning, state=state, commit=commit)
        for commit in commits
    ]


def compiled(folder, mesh):
    def run(model):
        return model if mesh is None else torch.compile(model, fullgraph=True, backend="aot_eager")

    return dreamzero(folder, mesh, run, num_layers=1)


def video(folder, mesh, graphs=False, storage=None, quant=None):
    model = CausalWan.from_pretrained(folder / "video", mesh=mesh, split="tokens", quant=quant)
    found = []
    for keep_sinks in (True, False):
        stream = VideoStream(model, VideoSettings(keep_sinks=keep_sinks), streams=2, storage=storage)
        stream._graphs = Graphs(model.device, graphs)
        for _ in range(2):
            stream.set_prompt(torch.randn(2, 5, 7))
            found += [stream.step() for _ in range(5)]
        stream.reset([1])
        found.append(stream.step())
    return found


def video_in_8_bits(folder, mesh):
    return video(folder, mesh, storage=torch.int8, quant="int8")


def open_pool(folder, mesh, storage=None):
    model = Waypoint.from_pretrained(folder / "world", mesh=mesh, split="tokens")
    return WorldPool(model, TAEHV.from_pretrained(folder / "world"), 2, storage=storage)


def worlds(folder, mesh, graphs=False, storage=None):
    pool = open_pool(folder, mesh, storage)
    pool._graphs = Graphs(pool.model.device, graphs)
    both = [pool.open(1), pool.open(2)]
    pool.prime(both[:1], [tiny_world.image()])
    return [pool.step_latents(both, [tiny_world.control(i), None]) for i in range(6)], pool.snapshot(both[1]).tensors


def in_graphs(folder, mesh):
    with pytest.MonkeyPatch.context() as patch:
        captured = fake_cuda.install(patch) if mesh is not None else None
        found = video(folder, mesh, graphs=mesh is not None), worlds(folder, mesh, graphs=mesh is not None)
    assert mesh is None or (len(captured) == 5 and all(graph.replays for graph in captured))
    return found


def snapshots(folder, mesh):
    """One process's file opens here, and is written again with the same bytes."""
    found = []
    for name, storage in (("plain", None), ("fp8", torch.float8_e4m3fn)):
        pool = open_pool(folder, mesh, storage)
        world = pool.restore(folder / f"{name}.safetensors")
        again, first = pool.snapshot(world), Snapshot.load(folder / f"{name}.safetensors")
        assert again.model == first.model and again.tensors.keys() == first.tensors.keys()
        assert all(x.view(torch.uint8).equal(first.tensors[key].view(torch.uint8)) for key, x in again.tensors.items())
        found.append(pool.step_latents([world]))
    return found


def train(model, state=None):
    """Gradients of a rollout in which each chunk is made from the last, and of a whole clip."""
    model.enable_gradient_checkpointing()
    latents, context = torch.randn(2, 3, 7, *FRAME).requires_grad_(), torch.randn(2, 5, 7).requires_grad_()
    conditioning, timestep, x = model.condition(context), (1000 * torch.rand(2, 7)).requires_grad_(), latents[:, :, :1]
    state = model.new_state(2, move_sinks=True, spare=5, **state or {})
    for frame in range(5):
        x = model(x, timestep[:, frame, None], conditioning, state=state, commit=True)[0]
    whole = model(latents, timestep, conditioning)[0]
    (x.float().square().mean() + whole.float().square().mean()).backward()
    grads = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    grads = {name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for name, grad in grads.items()}
    return x.detach(), whole.detach(), latents.grad, context.grad, 100 * timestep.grad, grads


def trained(folder, mesh):
    return train(CausalWan.from_pretrained(folder / "video", mesh=mesh, split="tokens").requires_grad_())


def trained_after_its_tensors_were_replaced(folder, mesh):
    model = CausalWan.from_pretrained(folder / "video", mesh=mesh, split="tokens").requires_grad_()
    train(model)
    torch.utils.swap_tensors(model.head.head.weight, torch.nn.Parameter(model.head.head.weight.detach().clone()))
    model.blocks[0] = pickle.loads(pickle.dumps(model.blocks[0]))
    model.zero_grad()
    return train(model)


def trained_on_the_kernels(folder, mesh):
    model = split(tiny.model(**VIDEO, num_layers=1, video=SETTINGS), mesh).requires_grad_()
    with kinetrope.backend("torch" if mesh is None else "triton"), poisoning(), recording() as launched:
        found = train(model)
    assert mesh is None or any("backward" in launch.name for launch in launched)
    return found


def trained_with_a_lora(folder, mesh):
    import peft

    model = CausalWan.from_pretrained(folder / "video", mesh=mesh, split="tokens")
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["k", "ffn.0"], init_lora_weights=False), model)
    return train(model)


def trained_policy_and_world(folder, mesh):
    policy, world = split(tiny.model(**WAN), mesh), open_pool(folder, mesh).model
    given, latents = robot(policy.config, True), torch.randn(1, *world.config.latent_shape)
    controls = torch.randn(1, world.config.n_buttons + 3)
    leaves = [
        given["action"],
        given["robot_state"],
        given["y"],
        latents,
        controls,
        *policy.parameters(),
        *world.parameters(),
    ]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    outputs = policy(**given, conditioning=policy.condition(**tiny.prompt(policy.config, 2)), state=policy.new_state(2))
    outputs = *outputs, world(latents, 1.0, controls, state=world.new_state())
    sum(output.square().mean() for output in outputs).backward()
    return [leaf.grad for leaf in leaves]


def spread(folder, mesh, tokens, root=True, **options):
    model = CausalWan.from_pretrained(folder / "video", mesh=mesh if tokens else None, split="tokens").requires_grad_()
    for module in () if mesh is None else (*model.blocks, *[model] * root):
        fully_shard(module, mesh=mesh, **options)
    return model


def fsdp(folder, mesh):
    return train(spread(folder, mesh, tokens=False))


def fsdp_with_split_tokens(folder, mesh):
    return [train(spread(folder, mesh, True, root, reshard_after_forward=root)) for root in (True, False)]


def fsdp_saves(folder, mesh):
    model, target = spread(folder, mesh, tokens=True), folder / f"saved-{mesh and mesh.size()}"
    train(model)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(target)
    return CausalWan.from_pretrained(target).state_dict()


def fsdp_in_bfloat16(folder, mesh):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    model = spread(folder, mesh, tokens=True, mp_policy=policy)
    return train(model.bfloat16() if mesh is None else model, {"dtype": torch.bfloat16})[-1]


def diffusers_context_parallelism(folder, mesh):
    from diffusers import ContextParallelConfig, WanTransformer3DModel

    sizes = {"in_channels": 2, "out_channels": 2, "text_dim": 4, "freq_dim": 4, "ffn_dim": 8, "rope_max_seq_len": 4}
    model = WanTransformer3DModel(num_layers=2, num_attention_heads=2, attention_head_dim=16, **sizes)
    inputs = torch.randn(1, 2, 2, 4, 4), torch.rand(1), torch.randn(1, 6, 4)
    if mesh is None:
        return model(*inputs, return_dict=False)[0].detach()
    with pytest.MonkeyPatch.context() as patch:  # diffusers looks for a GPU
        patch.setattr(torch.accelerator, "device_count", lambda: 1)
        patch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cpu"))
        model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=mesh.size()))
    summary = kinetrope.patch(model)
    with torch.no_grad(), kinetrope.backend("triton"), recording() as launched:
        out = model(*inputs, return_dict=False)[0]
    assert not summary.fallbacks and [launch.name for launch in launched].count("rope_kernel") >= 2
    return out


def costs(folder, mesh):
    model, pool = split(tiny.model(**WAN), mesh), open_pool(folder, mesh)
    state, conditioning, sent = model.new_state(2), model.condition(**tiny.prompt(model.config, 2)), []
    latents, controls = torch.randn(1, *pool.model.config.latent_shape), torch.zeros(1, pool.model.config.n_buttons + 3)
    for call in (
        lambda: model(**robot(model.config, True), conditioning=conditioning, state=state, commit=True),
        lambda: pool.model(latents, 1.0, controls, state=pool.pipeline.state),
    ):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call()
        sent.append(dict(Counter(event.name for event in profile.events() if event.name.startswith("gloo:"))))
    return {"sent": sent, "rings": (state.nbytes, pool.pipeline.state.nbytes)}


def refusals(folder, mesh):
    world = tiny_world.waypoint(**{key: WORLD[key] for key in list(WORLD)[:-1]})
    early, frame = world.new_state(), (torch.zeros(1, *world.config.latent_shape), 1.0, torch.zeros(1, 259))
    alone = init_device_mesh("cpu", (mesh.size(), 1), mesh_dim_names=("tokens", "weights"))["weights"]
    apart = CausalWan.from_pretrained(folder / "video", mesh=mesh, split="tokens").requires_grad_()
    fully_shard(apart.blocks[0], mesh=alone)
    casting = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    return parallel_ranks.messages_of(
        lambda: shard(tiny_world.waypoint(), mesh, split="tokens"),
        lambda: shard(world, mesh),
        lambda: shard(NaViT(NaViTConfig(), device="meta"), mesh, split="tokens"),
        lambda: shard(world, mesh, split="heads"),
        lambda: shard(world, mesh, split="tokens")(*frame, state=early),
        lambda: CausalWan.from_pretrained(folder / "video", mesh=mesh).save_pretrained(folder / "never"),
        lambda: train(apart),
        lambda: train(spread(folder, mesh, True, **casting), {"dtype": torch.bfloat16}),
        lambda: train(spread(folder, mesh, True, root=False, **casting)),
        lambda: VideoStream(spread(folder, mesh, True, root=False)).set_prompt(torch.zeros(1, 5, 7)),
    )


def run(name, folder, mesh):
    torch.manual_seed(1)
    return globals()[name](folder, mesh)


if __name__ == "__main__":
    parallel_ranks.main(run)

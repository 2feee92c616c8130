"""Fine-tune a tiny text-to-video model, with its weights spread by FSDP and its tokens split over the same ranks.

    torchrun --standalone --nproc-per-node 2 examples/fine_tune.py tuned
    kinetrope video tuned "a wave" --seconds 2 --out wave.mp4

A travelling wave stands in for the latents of your clips, and zeros for their prompts. To train a real model, load it
with `CausalWan.from_pretrained` instead.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from kinetrope.models import CausalWan, CausalWanConfig, shard
from kinetrope.pipelines import VideoSettings

FRAMES, CHUNK, HEIGHT, WIDTH = 6, 2, 4, 6
VIDEO = VideoSettings(chunk_frames=CHUNK, window=4, sink=1, latent_size=(HEIGHT, WIDTH))
CONFIG = CausalWanConfig(
    model_type="t2v",
    dim=96,
    num_heads=6,
    ffn_dim=192,
    num_layers=2,
    in_dim=16,
    text_len=32,
    frame_seqlen=HEIGHT * WIDTH // 4,
    num_action_per_block=0,
    video=VIDEO,
)


def clips(batch: int) -> torch.Tensor:
    """`[batch, 16, FRAMES, HEIGHT, WIDTH]`."""
    channel, frame, _, column = torch.meshgrid(*map(torch.arange, (16, FRAMES, HEIGHT, WIDTH)), indexing="ij")
    return torch.sin(channel + frame - column).expand(batch, -1, -1, -1, -1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a tiny CausalWan. Start it with torchrun.")
    parser.add_argument("folder", help="where the model is saved")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --standalone --nproc-per-node 2 fine_tune.py FOLDER")
    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (int(os.environ["WORLD_SIZE"]),))

    torch.manual_seed(0)  # the ranks share each sample, so they must draw the same weights, clips and noise
    model = shard(CausalWan(CONFIG), mesh, split="tokens").requires_grad_()
    model.enable_gradient_checkpointing()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for step in range(arguments.steps):
        clean = clips(batch=4)
        noise, levels = torch.randn_like(clean), torch.rand(len(clean), FRAMES)  # a level for each frame
        context = torch.zeros(len(clean), CONFIG.text_len, CONFIG.text_dim)
        clean, noise, levels, context = (x.to(mesh.device_type) for x in (clean, noise, levels, context))

        noisy = clean.lerp(noise, levels[:, None, :, None, None])
        velocity, _ = model(noisy, 1000 * levels, model.condition(context))  # with no state, a whole clip
        loss = (velocity - (noise - clean)).square().mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if dist.get_rank() == 0 and (step % 10 == 0 or step == arguments.steps - 1):
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    model.save_pretrained(arguments.folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

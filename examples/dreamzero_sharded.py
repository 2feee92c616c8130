"""Run DreamZero's closed loop with the model split over several GPUs, or over processes on a CPU.

    torchrun --standalone --nproc-per-node 2 examples/dreamzero_sharded.py

Random tensors stand in for what the text, CLIP and VAE encoders would give.
"""

import argparse
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from kinetrope.models import CausalWan
from kinetrope.pipelines import CausalWanLoop


def drive(name: str, size: list[int], steps: int, mesh: DeviceMesh) -> None:
    model = CausalWan.from_pretrained(name, mesh=mesh)
    config = model.config

    def encoded(*shape: int) -> Tensor:
        """The first rank has the robot and the encoders, and every rank needs the same inputs."""
        tensor = torch.randn(1, *shape, device=model.device)
        dist.broadcast(tensor, src=0)
        return tensor

    context, negative_context = (encoded(config.text_len, config.text_dim) for _ in range(2))
    loop = CausalWanLoop(model, negative_context)
    for step in range(steps):
        began, starts = time.perf_counter(), loop.starts_episode(context)
        video, actions = loop.step(
            context,
            encoded(config.out_dim, 1 if starts else config.num_frame_per_block, *size),
            encoded(config.num_state_per_block, config.max_state_dim),
            clip_feature=encoded(257, 1280) if starts else None,
            y=encoded(config.in_dim - config.out_dim, config.window, *size) if starts else None,
        )
        actions = actions.cpu()  # waits for the GPU
        if dist.get_rank() == 0:
            seconds = time.perf_counter() - began
            print(f"step {step}: actions {list(actions.shape)} and video {list(video.shape)} in {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run DreamZero's closed loop, split over torchrun's processes.")
    parser.add_argument("model", nargs="?", default="GEAR-Dreams/DreamZero-DROID", help="a hub name or a folder")
    parser.add_argument("--latent-size", type=int, nargs=2, default=[44, 80], metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--steps", type=int, default=5, help="control steps")
    arguments = parser.parse_args()
    if min(*arguments.latent_size, arguments.steps) < 1 or max(arguments.latent_size) > 1024:
        parser.error("--steps must be at least 1, and --latent-size from 1 to 1024")
    if "WORLD_SIZE" not in os.environ:
        parser.error(f"start it with torchrun, as in: torchrun --standalone --nproc-per-node 2 {sys.argv[0]}")
    here, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if torch.cuda.is_available() and here > gpus:
        parser.error(f"--nproc-per-node must be at most this machine's {gpus} GPUs, got {here}")

    # This starts NCCL or gloo, and gives each process its own GPU.
    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (int(os.environ["WORLD_SIZE"]),))
    try:
        drive(arguments.model, arguments.latent_size, arguments.steps, mesh)
        dist.barrier()  # gloo can abort a process that exits while its last collective is winding up
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

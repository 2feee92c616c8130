"""Models small enough to step in milliseconds, whose rings wrap within six frames."""

import torch
import yaml

from kinetrope.models import TAEHV, Waypoint, WaypointConfig
from kinetrope.pipelines import CtrlInput, WorldPool
from tests.models.waypoint import published

CONFIG = published.REAL | yaml.safe_load("""{
    n_layers: 2, d_model: 32, mlp_ratio: 2, n_heads: 2, n_kv_heads: 1, channels: 4,
    height: 1, width: 2, tokens_per_frame: 2, scheduler_sigmas: [1.0, 0.3, 0.0],
    local_window: 3, global_window: 4, global_pinned_dilation: 2, global_attn_period: 2
}""")
FRAME_SIZE = (18, 32)


def waypoint(device=None, dtype=None, **changes):
    values = {key: value for key, value in CONFIG.items() if key != "tokens_per_frame"}
    return Waypoint(WaypointConfig.from_dict(values, **changes), device=device, dtype=dtype)


def pool(capacity=1, device=None, dtype=None, cuda_graphs=True, weights=0, **changes):
    """Pools with equal `weights` have equal models."""
    torch.manual_seed(weights)
    model = waypoint(device, dtype, **changes)
    taehv = TAEHV(latent_channels=model.config.channels, width=4, device=device, dtype=dtype)
    for name, weight in taehv.named_parameters():
        if name.endswith("bias") and name != "decoder.22.bias":
            weight.zero_()  # at this width they drown the latent
    taehv.get_parameter("decoder.22.weight").mul_(4)
    return WorldPool(model, taehv, capacity, frame_size=FRAME_SIZE, cuda_graphs=cuda_graphs)


def write(folder, **changes):
    """A checkpoint folder that holds both models. Its weights do not depend on torch's generator."""
    config = CONFIG | {"ae_uri": str(folder)} | changes
    published.write_taehv(folder, published.taehv_weights(0, latent=config["channels"], w=2))
    return published.write_waypoint(folder, config, published.waypoint_weights(config, 0))


def image(seed=0, shape=(*FRAME_SIZE, 3)):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def control(i):
    return CtrlInput({i % 7, 87}, (0.1 * (i % 5), -0.2), i % 3 - 1)


def play(pool, world, steps):
    """`[steps, 4, H, W, 3]`, with controls that follow the world's clock."""
    return torch.cat([pool.step([world], [control(world.clock)]) for _ in range(steps)])


def everything(pool):
    """A copy of the clocks and of what every slot holds."""
    pipeline = pool.pipeline
    held = [pipeline.state.read(slot) | pipeline.histories.read(slot) for slot in range(pool.capacity)]
    return [*held, [ring.clock.clone() for ring in pipeline.state.rings], pool.free]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

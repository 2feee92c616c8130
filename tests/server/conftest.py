from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from kinetrope.models.causal_wan.releases import WAN_1_3B
from kinetrope.pipelines import VideoSettings, VideoStream
from kinetrope.pipelines.video.clip import random_parts


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    """Starts a server on loopback. Returns its app, which has its `link`."""
    from kinetrope.server import PlayApp  # here, so that without its extra only this folder is skipped
    from kinetrope.server.app import serving

    def start(model=None, picture=None, **options):
        app = PlayApp(**options)
        if model is not None:
            app.load(model, picture=picture)
        app.link = f"{stack.enter_context(serving(app, '127.0.0.1', 0))}/{app.token}/"
        return app

    return start


@pytest.fixture
def join(stack):
    from scripts.play_client import Client

    def connect(app, state="ready", **options):
        client = stack.enter_context(Client(app.link, **options))
        client.wait_until(state)
        return client

    return connect


@pytest.fixture
def video_stream():
    """Makes a `VideoStream` of 32×16 frames, whose text encoder refuses prompts of more than 60 characters."""

    def make(streams=1, device="cpu"):
        sizes = {"dim": 32, "num_heads": 2, "ffn_dim": 16, "num_layers": 1, "text_len": 3, "text_dim": 4}
        config = replace(WAN_1_3B, frame_seqlen=2, **sizes)
        model, taehv, encode = random_parts(config, 0, None, None, device=torch.device(device))

        def limited(prompts, length):
            if len(prompts[0]) > 60:
                raise ValueError(f"{prompts[0]} is too long")
            return encode(prompts, length)

        settings = VideoSettings(chunk_frames=1, window=3, sink=1, steps=(1000,), latent_size=(2, 4))
        return VideoStream(model, settings, text_encoder=limited, decoder=taehv, streams=streams)

    return make

"""NaViT on a mixed batch of images and clips, beside the installed transformers tower with the same weights."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from kinetrope.bench.peers import EAGER, Absent
from kinetrope.bench.problem import Benchmark
from kinetrope.models import NaViT, NaViTConfig
from kinetrope.models.navit.config import hub_names
from kinetrope.models.navit.encoder import cut_patches
from kinetrope.verify.accuracy import Function
from kinetrope.verify.problem import Case, Filler, Workload, bytes_of, make_case


class NaViTEncode(Workload):
    images: tuple[tuple[int, int], ...]  # heights and widths in patches, as for the clips
    clips: tuple[tuple[int, int], ...]
    frames: int = 8  # of each clip
    layers: int = 50
    heads: int = 16  # of 96 channels; the other widths keep their proportions

    @property
    def config(self) -> NaViTConfig:
        return NaViTConfig(
            hidden_size=96 * self.heads,
            num_attention_heads=self.heads,
            intermediate_size=560 * self.heads,
            projector_hidden_size=256 * self.heads,
            num_hidden_layers=self.layers,
        )

    @property
    def segments(self) -> tuple[tuple[int, int], ...]:
        return self.images + self.clips * (self.frames // self.config.patch_temporal)

    @property
    def shape(self) -> str:
        patches = sum(height * width for height, width in self.segments)
        return f"{patches}×{self.config.hidden_size}, {len(self.segments)} segments, {self.layers} layers"

    def build(self, fill: Filler) -> Benchmark:
        model, side = NaViT(self.config, device=fill.device, dtype=fill.dtype), self.config.patch_size
        visions = [fill.normal(3, height * side, width * side) for height, width in self.images]
        visions += [fill.normal(self.frames, 3, height * side, width * side) for height, width in self.clips]

        @cache
        def stock() -> Function:
            # Its processor cuts the patches, so that is left out of its time, though not of ours.
            tower, patches = stock_tower(model), torch.cat([cut_patches(model.config, vision) for vision in visions])
            grids = torch.tensor(model.plan(visions).grids, device=fill.device)
            return lambda *_: tower(patches, grids)

        return Benchmark(
            tuple(visions),
            lambda *inputs: model(inputs),
            lambda *inputs: stock()(*inputs),
            least_bytes=bytes_of(*visions, *model.parameters()),
            flops=_flops(model, self.segments),
            peers={EAGER: stock},
            capturable=False,  # the stock tower reads its spans on the host in every layer
        )


def stock_tower(model: NaViT) -> Callable[[Tensor, Tensor], Tensor]:
    """transformers' tower and adapter, with its default attention, on the model's own tensors."""
    try:
        import transformers

        if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
            raise ImportError  # some earlier ones read the position table in another order
        from transformers.models.muse_glimmer import modeling_muse_glimmer as muse
    except ImportError:
        raise Absent("needs transformers 5.27 or later") from None

    ours = model.config
    sizes = ("hidden_size", "num_attention_heads", "intermediate_size", "num_hidden_layers")
    config = transformers.MuseGlimmerConfig(
        vision_config={name: getattr(ours, name) for name in sizes},
        out_hidden_size=model.adapter.fc1.in_features,
        projector_hidden_size=ours.projector_hidden_size,
    )
    with torch.device("meta"):
        tower, adapter = muse.MuseGlimmerVisionModel(config.vision_config), muse.MuseGlimmerVisionAdapter(config)
    tower.rotary_emb = muse.MuseGlimmerVisionRotaryEmbedding(config.vision_config).to(model.device)
    weights: dict[str, Tensor] = {}
    for name, tensor in model.state_dict().items():
        names = [part.removeprefix("model.") for part in hub_names(name)]
        weights.update(zip(names, tensor.chunk(len(names)), strict=True))
    torch.nn.ModuleDict({"vision_tower": tower, "vision_adapter": adapter}).eval().load_state_dict(weights, assign=True)
    return lambda patches, grids: adapter(tower(patches, grids).last_hidden_state)


def _flops(model: NaViT, segments: Sequence[tuple[int, int]]) -> int:
    config = model.config

    def pairs(length: int, window: int) -> int:
        return length // window * window**2 + (length % window) ** 2

    full = sum((height * width) ** 2 for height, width in segments)
    windowed = sum(pairs(h, config.pos_emb_height) * pairs(w, config.pos_emb_width) for h, w in segments)
    attention = 4 * config.hidden_size * sum(full if layer.full else windowed for layer in model.layers)
    tower = sum(w.numel() for w in (model.patch_embedding.weight, *model.layers.parameters()) if w.dim() == 2)
    adapter = sum(w.numel() for w in model.adapter.parameters()) // config.merge_size**2
    return attention + 2 * (tower + adapter) * sum(height * width for height, width in segments)


def cases() -> Iterator[Case]:
    # Pictures of 448², 640×480, 1024² and 1080p, and four seconds of video.
    real = NaViTEncode(images=((32, 32), (34, 46), (74, 74), (78, 138)), clips=((18, 32),))
    medium = {"images": ((12, 12), (8, 36), (34, 4)), "clips": ((4, 8),), "layers": 4, "heads": 4}
    small = {"images": ((2, 34), (4, 2)), "clips": ((2, 2),), "frames": 4, "layers": 2, "heads": 1}
    yield make_case("encode", "navit/mixed", real, medium, small)

"""diffusers' Chroma: Flux's blocks, with modulation that the model works out for them, and a mask."""

from typing import Any

from diffusers.models.transformers import transformer_chroma as chroma
from torch import Tensor

from kinetrope.integrations.patching._layers import CosSin
from kinetrope.integrations.patching._step import Recipe, taking
from kinetrope.integrations.patching.diffusers_models import _blocks as blocks
from kinetrope.integrations.patching.diffusers_models.image import flux
from kinetrope.integrations.patching.samples import Sample, SampleSizes

_OTHERS = "temb image_rotary_emb attention_mask joint_attention_kwargs"


def _for_attention(tables: CosSin | None, mask: Tensor | None, options: Any) -> dict[str, Any]:
    mask = None if mask is None else mask[:, None, None, :] * mask[:, None, :, None]
    return dict(image_rotary_emb=tables, attention_mask=mask, **options or {})


@taking(f"{blocks.STREAMS} {_OTHERS}")
def _double_block(block: Any, image: Tensor, text: Tensor, temb: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return flux.two_streams(block, image, text, (temb[:, :6], temb[:, 6:]), **_for_attention(*others))


@taking(f"hidden_states {_OTHERS}")
def _single_block(block: Any, x: Tensor, temb: Tensor, *others: Any) -> Tensor:
    return flux.one_stream(block, x, temb, **_for_attention(*others))


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    single, tables = "Single" in cls.__name__, sizes.tables(sizes.words + sizes.tokens)
    given = {"hidden_states": sizes.normal(1, len(tables[0]), sizes.width)} if single else sizes.streams()
    given |= {"temb": sizes.vectors(1, 3 if single else 12), "image_rotary_emb": tables}
    return cls(sizes.width, sizes.heads, sizes.head_dim), given


def recipe(cls: type) -> Recipe:
    double = blocks.adaln_step(chroma.ChromaAdaLayerNormZeroPruned, blocks.double_adaln, "")
    single = blocks.adaln_step(chroma.ChromaAdaLayerNormZeroSinglePruned, blocks.single_adaln, "")
    own = flux.steps(chroma.ChromaTransformerBlock, _double_block, chroma.ChromaSingleTransformerBlock, _single_block)
    return blocks.recipe(cls, _sample, double, single, *own)

"""diffusers' LTX-Video and LTX-2: RMS norms, QK-norm across heads, and RoPE with other angles for each head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations._layers import CosSin, in_heads
from kinetrope.integrations.patching._step import Decline, Recipe, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks


def _vectors(table: Tensor, temb: Tensor) -> Sequence[Tensor]:
    """A block's own rows, each plus its part of `temb` `[B, 1 or S, rows·C]`."""
    return (table.to(temb.device) + temb.unflatten(-1, (len(table), -1))).unbind(2)


@taking(f"{blocks.STREAMS} temb image_rotary_emb encoder_attention_mask")
def _block(block: Any, x: Tensor, text: Tensor, temb: Tensor, tables: CosSin | None, mask: Tensor | None) -> Tensor:
    y, gate, *mlp_vectors = blocks.modulate(x, _vectors(block.scale_shift_table, temb), block.norm1, block.attn1)
    x = ops.gated_residual(x, block.attn1(hidden_states=y, encoder_hidden_states=None, image_rotary_emb=tables), gate)
    y = block.attn2(x, encoder_hidden_states=text, image_rotary_emb=None, attention_mask=mask)
    return blocks.finish(x, y, [None, *mlp_vectors], block.norm2, block.ff)


def _own_and_text(block: Any, stream: str, given: Sequence[Any], **options: Any) -> Any:
    """The video's or the audio's attention to itself and to its text. Also gives the vectors for its MLP."""
    x, text, temb, _, _, text_temb, tables, _, text_mask, own_mask, *_ = given
    names = "scale_shift_table", "norm1", "attn1", "norm2", "attn2"
    table, norm1, attn1, norm2, attn2 = (getattr(block, stream + name) for name in names)
    y, gate, *others = blocks.modulate(x, _vectors(table, temb), norm1, attn1)
    modulated = block.audio_cross_attn_adaln if stream else block.video_cross_attn_adaln
    text_shift, text_scale, text_gate = others[3:6] if modulated else (None, None, None)
    y = attn1(hidden_states=y, encoder_hidden_states=None, attention_mask=own_mask, query_rotary_emb=tables, **options)
    x, y = blocks.join(x, y, (gate, text_shift, text_scale), norm2, attn2)
    if block.cross_attn_adaln:
        table = getattr(block, f"{stream}prompt_scale_shift_table")
        shift, scale = table.to(x).unbind() if text_temb is None else _vectors(table, text_temb)
        text = text * (1 + scale) + shift
    y = attn2(y, encoder_hidden_states=text, query_rotary_emb=None, attention_mask=text_mask)
    return ops.gated_residual(x, y, text_gate), others[:3]


@taking(  # in pairs, the video's and then the audio's, but for the last two
    "hidden_states audio_hidden_states encoder_hidden_states audio_encoder_hidden_states temb temb_audio "
    "temb_ca_scale_shift temb_ca_audio_scale_shift temb_ca_gate temb_ca_audio_gate temb_prompt temb_prompt_audio "
    "video_rotary_emb audio_rotary_emb ca_video_rotary_emb ca_audio_rotary_emb encoder_attention_mask "
    "audio_encoder_attention_mask self_attention_mask audio_self_attention_mask a2v_cross_attention_mask "
    "v2a_cross_attention_mask use_a2v_cross_attention use_v2a_cross_attention perturbation_mask all_perturbed"
)
def _audio_and_video_block(block: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
    given = arguments[0:-2:2], arguments[1:-2:2]
    _, _, _, tembs, gate_tembs, _, _, turns, _, _, masks, are_used = zip(*given, strict=True)
    options = {"perturbation_mask": arguments[-2], "all_perturbed": arguments[-1]} if block.perturbed_attn else {}
    video, audio = _own_and_text(block, "", given[0], **options), _own_and_text(block, "audio_", given[1], **options)

    # Each table has a scale and a shift for audio to video, the same for video to audio, and then a gate.
    streams, mlp_vectors = zip(video, audio, strict=True)
    norms = block.audio_to_video_norm, block.video_to_audio_norm
    tables = block.video_a2v_cross_attn_scale_shift_table, block.audio_a2v_cross_attn_scale_shift_table
    vectors = _vectors(tables[0][:4], tembs[0]), _vectors(tables[1][:4], tembs[1])

    def finish(own: int, attn: nn.Module, norm: nn.Module, mlp: nn.Module) -> Tensor:
        if not are_used[own]:
            y, gate = blocks.modulate(streams[own], mlp_vectors[own], norm, mlp)
            return ops.gated_residual(streams[own], mlp(y), gate)
        shifts_and_scales = [(each[2 * own + 1], each[2 * own]) for each in vectors]
        x, other = (blocks.modulate(streams[i], shifts_and_scales[i], norms[i], attn)[0] for i in (own, 1 - own))
        rotations = {"query_rotary_emb": turns[own], "key_rotary_emb": turns[1 - own]}
        y = attn(x, encoder_hidden_states=other, attention_mask=masks[own], **rotations)
        gate = _vectors(tables[own][4:], gate_tembs[own])[0]
        return blocks.finish(streams[own], y, [gate, *mlp_vectors[own]], norm, mlp)

    first = finish(0, block.audio_to_video_attn, block.norm3, block.ff)
    return first, finish(1, block.video_to_audio_attn, block.audio_norm3, block.audio_ff)


@taking(f"{attention.USUAL} image_rotary_emb")
def _attention(attn: Any, x: Any, context: Any, mask: Tensor | None, q_tables: Any, k_tables: Any = None) -> Tensor:
    source, interleaved = x if context is None else context, getattr(attn, "rope_type", "interleaved") == "interleaved"
    if mask is not None:
        mask = attn.prepare_attention_mask(mask, source.shape[1], source.shape[0])
        mask = mask.view(source.shape[0], attn.heads, -1, mask.shape[-1])
    q, k, v = in_heads([attn.to_q(x), attn.to_k(source), attn.to_v(source)], attn.inner_dim // attn.heads)

    def by_head(tables: CosSin) -> CosSin:
        """From `[B,S,H·D]` with each angle twice in a row, or from `[B,H,S,D/2]`."""
        return [t[..., ::2].unflatten(-1, (attn.heads, -1)) if interleaved else t.transpose(1, 2) for t in tables]

    if q_tables is None or k_tables is None:
        q, k = blocks.norm_and_rotate(
            q, k, (attn.norm_q, attn.norm_k), q_tables and by_head(q_tables), interleaved, "token"
        )
    else:
        q = blocks.norm_and_rotate(q, None, (attn.norm_q,), by_head(q_tables), interleaved, "token")[0]
        k = blocks.norm_and_rotate(k, None, (attn.norm_k,), by_head(k_tables), interleaved, "token")[0]
    out = attention.attend(attn, q, k, v, mask)
    if getattr(attn, "to_gate_logits", None) is not None:
        out = (out.unflatten(2, (attn.heads, -1)) * (2 * attn.to_gate_logits(x).sigmoid())[..., None]).flatten(2)
    return attention.project_out(attn, out)


@taking(f"{attention.USUAL} query_rotary_emb key_rotary_emb", "perturbation_mask all_perturbed")
def _ltx2_attention(attn: Any, *arguments: Any) -> Tensor | Decline:
    *usual, mask, perturbs_all = arguments
    if mask is not None or perturbs_all:
        return Decline(f"argument {'all_perturbed' if mask is None else 'perturbation_mask'}")
    return _attention(attn, *usual)


def _sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    tables = [table.flatten(2) for table in sizes.tables(1, sizes.tokens, sizes.heads)]
    given = sizes.streams() | {"temb": sizes.vectors(1, 1, count=6), "image_rotary_emb": tables}
    return cls(sizes.width, sizes.heads, sizes.head_dim, sizes.width), given


def _ltx2_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    """The audio has as many tokens as the text. The two streams meet in heads of the audio's size."""
    block = sizes.block or cls(*(sizes.width, sizes.heads, sizes.head_dim, sizes.width) * 2, rope_type="split")
    audio = replace(sizes, heads=block.audio_attn1.heads, head_dim=block.audio_attn1.head_dim, tokens=sizes.words)
    given = sizes.streams() | {f"audio_{name}": x for name, x in audio.streams().items()}
    rows = len(block.scale_shift_table), len(block.audio_scale_shift_table)
    for name, counts in {"temb{}": rows, "temb_ca{}_scale_shift": (4, 4), "temb_ca{}_gate": (1, 1)}.items():
        for stream, count, width in zip(("", "_audio"), counts, (sizes.width, audio.width), strict=True):
            given[name.format(stream)] = 0.3 * sizes.normal(1, 1, count * width)
    for name, heads, tokens in (
        ("video", sizes, sizes.tokens),
        ("audio", audio, audio.tokens),
        ("ca_video", audio, sizes.tokens),
        ("ca_audio", audio, audio.tokens),
    ):
        if block.attn1.rope_type == "split":
            given[f"{name}_rotary_emb"] = heads.tables(1, heads.heads, tokens, twice=False)
        else:
            given[f"{name}_rotary_emb"] = [table.flatten(2) for table in heads.tables(1, tokens, heads.heads)]
    return block, given


def recipe(cls: type) -> Recipe:
    ltx = library_of(cls)
    if "LTX2" not in cls.__name__:
        block = blocks.step(cls, _block, "norm1 norm2", "attn1 attn2 ff", "scale_shift_table")
        attend = attention.step(ltx.LTXAttention, _attention, ltx.LTXVideoAttnProcessor)
        return blocks.recipe(cls, _sample, block, attend)
    norms = "norm1 norm2 norm3 audio_norm1 audio_norm2 audio_norm3 audio_to_video_norm video_to_audio_norm"
    others = "attn1 attn2 ff audio_attn1 audio_attn2 audio_ff audio_to_video_attn video_to_audio_attn"
    processors = ltx.LTX2AudioVideoAttnProcessor, ltx.LTX2PerturbedAttnProcessor
    block = blocks.step(cls, _audio_and_video_block, norms, others, "perturbed_attn", "cross_attn_adaln")
    attend = attention.step(ltx.LTX2Attention, _ltx2_attention, *processors, inlets="to_gate_logits")
    return blocks.recipe(cls, _ltx2_sample, block, attend)

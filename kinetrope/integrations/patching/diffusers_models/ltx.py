"""diffusers' LTX-Video and LTX-2: RMS norms, QK-norm across heads, and RoPE with other angles for each head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations.patching._layers import CosSin, in_heads
from kinetrope.integrations.patching._step import Decline, Recipe, library_of
from kinetrope.integrations.patching.diffusers_models import _shared as shared
from kinetrope.integrations.patching.diffusers_models._shared import folded
from kinetrope.integrations.patching.samples import SampleSizes


def _vectors(table: Tensor, temb: Tensor) -> Sequence[Tensor]:
    """A block's own rows, each plus its part of `temb` `[B, 1 or S, rows·C]`."""
    return (table.to(temb.device) + temb.unflatten(-1, (len(table), -1))).unbind(2)


def _block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: CosSin | None = None,
    encoder_attention_mask: Tensor | None = None,
) -> Tensor:
    y, gate, *mlp_vectors = shared.modulate(hidden_states, _vectors(block.scale_shift_table, temb), block.norm1)
    y = block.attn1(hidden_states=y, encoder_hidden_states=None, image_rotary_emb=image_rotary_emb)
    x = ops.gated_residual(hidden_states, y, gate)
    y = block.attn2(
        x, encoder_hidden_states=encoder_hidden_states, image_rotary_emb=None, attention_mask=encoder_attention_mask
    )
    return shared.finish_stream(x, y, [None, *mlp_vectors], block.norm2, block.ff)


def _own_and_text(
    block: Any, stream: str, x: Tensor, text: Tensor, temb: Tensor, text_temb: Tensor | None, masks: Any, **own: Any
) -> tuple[Tensor, Sequence[Tensor]]:
    """The video's or the audio's attention to itself and to its text. Also gives the vectors for its MLP."""
    table, norm1, attn1, norm2, attn2 = (
        getattr(block, stream + name) for name in ("scale_shift_table", "norm1", "attn1", "norm2", "attn2")
    )
    y, gate, *others = shared.modulate(x, _vectors(table, temb), norm1)
    modulated = block.audio_cross_attn_adaln if stream else block.video_cross_attn_adaln
    text_shift, text_scale, text_gate = others[3:6] if modulated else (None, None, None)
    y = attn1(hidden_states=y, encoder_hidden_states=None, attention_mask=masks[0], **own)
    x, y = ops.residual_adaln(x, y, gate, text_scale, text_shift, **folded(norm2))
    if block.cross_attn_adaln:
        table = getattr(block, f"{stream}prompt_scale_shift_table")
        shift, scale = table.to(x).unbind() if text_temb is None else _vectors(table, text_temb)
        text = text * (1 + scale) + shift
    y = attn2(y, encoder_hidden_states=text, query_rotary_emb=None, attention_mask=masks[1])
    return ops.gated_residual(x, y, text_gate), others[:3]


def _audio_and_video_block(
    block: Any,
    hidden_states: Tensor,
    audio_hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    audio_encoder_hidden_states: Tensor,
    temb: Tensor,
    temb_audio: Tensor,
    temb_ca_scale_shift: Tensor,
    temb_ca_audio_scale_shift: Tensor,
    temb_ca_gate: Tensor,
    temb_ca_audio_gate: Tensor,
    temb_prompt: Tensor | None = None,
    temb_prompt_audio: Tensor | None = None,
    video_rotary_emb: CosSin | None = None,
    audio_rotary_emb: CosSin | None = None,
    ca_video_rotary_emb: CosSin | None = None,
    ca_audio_rotary_emb: CosSin | None = None,
    encoder_attention_mask: Tensor | None = None,
    audio_encoder_attention_mask: Tensor | None = None,
    self_attention_mask: Tensor | None = None,
    audio_self_attention_mask: Tensor | None = None,
    a2v_cross_attention_mask: Tensor | None = None,
    v2a_cross_attention_mask: Tensor | None = None,
    use_a2v_cross_attention: bool = True,
    use_v2a_cross_attention: bool = True,
    perturbation_mask: Tensor | None = None,
    all_perturbed: bool | None = None,
) -> tuple[Tensor, Tensor]:
    perturbed = {"perturbation_mask": perturbation_mask, "all_perturbed": all_perturbed} if block.perturbed_attn else {}
    video, video_mlp = _own_and_text(
        block, "", hidden_states, encoder_hidden_states, temb, temb_prompt,
        (self_attention_mask, encoder_attention_mask), query_rotary_emb=video_rotary_emb, **perturbed,
    )  # fmt: skip
    audio, audio_mlp = _own_and_text(
        block, "audio_", audio_hidden_states, audio_encoder_hidden_states, temb_audio, temb_prompt_audio,
        (audio_self_attention_mask, audio_encoder_attention_mask), query_rotary_emb=audio_rotary_emb, **perturbed,
    )  # fmt: skip

    # Each table has a scale and a shift for audio to video, the same for video to audio, and then a gate.
    streams, norms = (video, audio), (block.audio_to_video_norm, block.video_to_audio_norm)
    tables = block.video_a2v_cross_attn_scale_shift_table, block.audio_a2v_cross_attn_scale_shift_table
    vectors = _vectors(tables[0][:4], temb_ca_scale_shift), _vectors(tables[1][:4], temb_ca_audio_scale_shift)
    turns = ca_video_rotary_emb, ca_audio_rotary_emb

    def finish(
        own: int, is_used: bool, attn: nn.Module, mask: Any, gate_temb: Tensor, norm: Any, mlp: Any, mlp_vectors: Any
    ) -> Tensor:
        if not is_used:
            y, gate = shared.modulate(streams[own], mlp_vectors, norm)
            return ops.gated_residual(streams[own], mlp(y), gate)
        x, other = (
            ops.adaln(streams[i], *vectors[i][2 * own : 2 * own + 2], **folded(norms[i])) for i in (own, 1 - own)
        )
        y = attn(
            x,
            encoder_hidden_states=other,
            query_rotary_emb=turns[own],
            key_rotary_emb=turns[1 - own],
            attention_mask=mask,
        )
        return shared.finish_stream(streams[own], y, [*_vectors(tables[own][4:], gate_temb), *mlp_vectors], norm, mlp)

    to_video = use_a2v_cross_attention, block.audio_to_video_attn, a2v_cross_attention_mask, temb_ca_gate
    to_audio = use_v2a_cross_attention, block.video_to_audio_attn, v2a_cross_attention_mask, temb_ca_audio_gate
    video = finish(0, *to_video, block.norm3, block.ff, video_mlp)
    return video, finish(1, *to_audio, block.audio_norm3, block.audio_ff, audio_mlp)


def _attend(attn: Any, x: Tensor, context: Tensor | None, mask: Tensor | None, q_tables: Any, k_tables: Any) -> Tensor:
    source, interleaved = x if context is None else context, getattr(attn, "rope_type", "interleaved") == "interleaved"
    if mask is not None:
        mask = attn.prepare_attention_mask(mask, source.shape[1], len(source))
        mask = mask.view(len(source), attn.heads, -1, mask.shape[-1])
    q, k, v = in_heads([attn.to_q(x), attn.to_k(source), attn.to_v(source)], attn.inner_dim // attn.heads)

    def by_head(tables: CosSin) -> CosSin:
        """From `[B,S,H·D]` with each angle twice in a row, or from `[B,H,S,D/2]`."""
        return [t[..., ::2].unflatten(-1, (attn.heads, -1)) if interleaved else t.transpose(1, 2) for t in tables]

    if q_tables is None or k_tables is None:
        tables = None if q_tables is None else by_head(q_tables)
        q, k = shared.norm_and_rotate(q, k, attn.norm_q, attn.norm_k, tables, interleaved=interleaved, over="token")
    else:
        q, k = (
            ops.rope(
                y, None, *by_head(tables), interleaved=interleaved, norm="token", q_weight=norm.weight, eps=norm.eps
            )[0]
            for y, norm, tables in ((q, attn.norm_q, q_tables), (k, attn.norm_k, k_tables))
        )
    out = shared.attend(attn, q, k, v, mask)
    if getattr(attn, "to_gate_logits", None) is not None:
        out = (out.unflatten(2, (attn.heads, -1)) * (2 * attn.to_gate_logits(x).sigmoid())[..., None]).flatten(2)
    return shared.project_out(attn, out)


def _attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: CosSin | None = None,
    **kwargs: Any,
) -> Tensor | Decline:
    if reason := shared.attention_obstacle(attn, image_rotary_emb, kwargs):
        return Decline(reason)
    return _attend(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb, None)


def _ltx2_attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    query_rotary_emb: CosSin | None = None,
    key_rotary_emb: CosSin | None = None,
    **kwargs: Any,
) -> Tensor | Decline:
    asked = [name for name, value in kwargs.items() if value is not None and value is not False]
    tables = [*(query_rotary_emb or ()), *(key_rotary_emb or ())]
    if reason := shared.attention_obstacle(attn, tables, asked):
        return Decline(reason)
    return _attend(attn, hidden_states, encoder_hidden_states, attention_mask, query_rotary_emb, key_rotary_emb)


def _sample(cls: Any, sizes: SampleSizes) -> shared.Sample:
    tables = [table.flatten(2) for table in sizes.tables(1, sizes.tokens, sizes.heads)]
    given = sizes.streams() | {"temb": 0.3 * sizes.normal(1, 1, 6 * sizes.width), "image_rotary_emb": tables}
    return cls(sizes.width, sizes.heads, sizes.head_dim, sizes.width), given


def _ltx2_sample(cls: Any, sizes: SampleSizes) -> shared.Sample:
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
        block = shared.block_step(cls, _block, "norm1 norm2", "attn1 attn2 ff", "scale_shift_table")
        attention = shared.attention_step(ltx.LTXAttention, _attention, ltx.LTXVideoAttnProcessor)
        return shared.block_recipe(cls, _sample, block, attention)
    norms = "norm1 norm2 norm3 audio_norm1 audio_norm2 audio_norm3 audio_to_video_norm video_to_audio_norm"
    others = "attn1 attn2 ff audio_attn1 audio_attn2 audio_ff audio_to_video_attn video_to_audio_attn"
    processors = ltx.LTX2AudioVideoAttnProcessor, ltx.LTX2PerturbedAttnProcessor
    block = shared.block_step(cls, _audio_and_video_block, norms, others, "perturbed_attn", "cross_attn_adaln")
    attention = shared.attention_step(ltx.LTX2Attention, _ltx2_attention, *processors, optional="to_gate_logits")
    return shared.block_recipe(cls, _ltx2_sample, block, attention)

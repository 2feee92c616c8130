"""What attention in 8 bits costs real models."""

from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from skimage import data
from transformers import AttentionInterface, AutoModel, AutoModelForCausalLM, AutoTokenizer

from kinetrope import ops

pytestmark = pytest.mark.slow


def attention_in_8_bits(head_dim):
    """Both models have heads of 64, whose weights and values are in float16. Padded to 128, they are in FP8."""

    def attend(module, query, key, value, mask, scaling, **options):
        q, k, v = (F.pad(x.transpose(1, 2), (0, head_dim - 64)) for x in (query, key, value))
        out = ops.attention(q, k, v, scale=scaling, causal_block=1 if module.is_causal else None, quant="int8")
        return out[..., :64], None

    AttentionInterface.register("int8", attend)
    return "int8"


@torch.no_grad()
def test_smollm2s_perplexity_rises_at_most_one_percent():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)("\n".join(topics.values())[:10_000], return_tensors="pt").input_ids
    plain = model(tokens[:, :1024], labels=tokens[:, :1024]).loss.exp()
    model.set_attn_implementation(attention_in_8_bits(64))
    rise = model(tokens[:, :1024], labels=tokens[:, :1024]).loss.exp() / plain - 1
    print(f"perplexity: {plain:.3f}, {rise:+.2%}")
    assert 0 < abs(rise) and rise <= 0.01


@pytest.mark.parametrize("head_dim", [64, 128], ids=["float16", "fp8"])
@torch.no_grad()
def test_dinov2s_features_of_a_photo_keep_their_direction(head_dim):
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    photo = torch.from_numpy(data.astronaut()[:504, :504]).permute(2, 0, 1)[None] / 255
    photo = (photo - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[
        :, None, None
    ]
    plain = model(photo).last_hidden_state[0]
    model.set_attn_implementation(attention_in_8_bits(head_dim))
    cosines = F.cosine_similarity(model(photo).last_hidden_state[0], plain)
    print(
        f"cosines: {cosines[0]:.5f} of the class token, {cosines.mean():.5f} on average, {cosines.min():.5f} at least"
    )
    assert 0.99 <= min(cosines[0], cosines.mean()) < 1 - 1e-6

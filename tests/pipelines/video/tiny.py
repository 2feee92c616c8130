"""A diffusers pipeline's folder with a tiny real UMT5 and Wan VAE, and a tiny taew2_1."""

import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import save_file
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from kinetrope.models import TAEHV


def write_wan(folder, text_dim):
    torch.manual_seed(0)
    words = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz&'"]
    T5Tokenizer(vocab=[(word, -1.0) for word in words], extra_ids=0).save_pretrained(folder / "tokenizer")
    sizes = {"d_model": text_dim, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    UMT5EncoderModel(UMT5Config(vocab_size=len(words), **sizes)).save_pretrained(folder / "text_encoder")
    AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1).save_pretrained(folder / "vae")
    taehv = TAEHV(latent_channels=16, width=4, patch_size=1)
    save_file({name: x.contiguous() for name, x in taehv.state_dict().items()}, folder / "taew2_1.safetensors")
    return folder

"""A tiny model of any type that transformers has, made by shrinking that type's default config."""

import torch
import transformers

LAYERS, VOCABULARY = 4, 48
SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width",
    16: "intermediate_size ffn_dim ffn_hidden_size d_ff d_inner n_inner dff decoder_ffn_dim encoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size "
    "intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank o_lora_rank "
    "v_head_dim index_head_dim qk_head_dim chunk_size mamba_chunk_size mamba_d_head mamba_head_dim",
    8: "head_dim global_head_dim swa_head_dim d_kv d_head kv_channels qk_rope_head_dim qk_nope_head_dim mamba_d_state "
    "state_size ssm_state_size linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input",
    4: "num_attention_heads num_heads n_head n_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads num_kv_heads swa_num_attention_heads swa_num_key_value_heads index_n_heads mamba_n_heads "
    "mamba_num_heads linear_num_key_heads linear_num_value_heads linear_num_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts sliding_window sliding_window_size attention_chunk_size rotary_dim index_topk "
    "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth",
    2: "num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts o_groups index_block_size index_topk_blocks",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    VOCABULARY: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
NEEDED = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts")  # whose default may be None
MOST_WEIGHTS = 5_000_000


def shrunk(config, **changes):
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = shrunk(value)
        elif name in SIZE_OF and (type(value) is int or (value is None and name in NEEDED)):
            changes.setdefault(name, SIZE_OF[name])
        elif name.endswith(("_token_id", "_index")) and type(value) is int:
            changes.setdefault(name, min(value, VOCABULARY - 1))
        elif isinstance(value, list | tuple) and len(value) == layers:
            kinds = list(dict.fromkeys(value))  # each kind of layer stays, and the last stays last
            changes.setdefault(name, [*(kinds * LAYERS)[: LAYERS - 1], value[-1]])
    return type(config)(**changes)


def is_tiny(auto, config):
    with torch.device("meta"):
        return sum(map(torch.numel, auto.from_config(config, attn_implementation="eager").parameters())) <= MOST_WEIGHTS


def tiny_model(auto, config, implementation):
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation=implementation, dtype=torch.float32)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.is_floating_point():
                weight.normal_(float(weight.dim() == 1 and name.endswith("weight")), 0.2)
    return model.eval()

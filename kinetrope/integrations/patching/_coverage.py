"""Which calls of a transformers attention layer the ops cover."""

from typing import Any

from kinetrope._checks import check_head_dim

# Models hand these down to every layer, and SDPA's result depends on none of them.
_BYSTANDERS = ("position_ids", "use_cache", "output_attentions", "output_hidden_states", "num_items_in_batch")


def attention_obstacle(layer: Any, mask: object, dropout: float, causal: bool, options: dict[str, Any]) -> str | None:
    """Why this call is more than plain attention, `causal` or not. None if it is not."""
    # Only SDPA says everything through its mask. Eager attention returns its weights, unasked, for hooks to collect,
    # and flash attention finds packed sequences in the positions.
    if layer.config._attn_implementation != "sdpa":
        return f"attn_implementation is {layer.config._attn_implementation}"
    if mask is not None:
        return "attention mask"
    if layer.training and dropout:
        return "dropout"
    asked = options.get("is_causal")
    if layer.is_causal != causal or (asked is not None and asked != causal):
        return "is_causal was changed"
    for name, value in options.items():
        if value is not None and name != "is_causal" and name not in _BYSTANDERS:
            return f"argument {name}"
    try:
        check_head_dim("head_dim", layer.head_dim)
    except ValueError:
        return f"head size {layer.head_dim}"
    return None

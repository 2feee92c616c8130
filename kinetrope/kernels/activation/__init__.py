"""An MLP's activation."""

"""QK norm and rotary position embedding."""

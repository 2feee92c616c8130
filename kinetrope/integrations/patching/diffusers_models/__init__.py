"""The recipes for diffusers' transformers (DiTs), and the forms that they share."""

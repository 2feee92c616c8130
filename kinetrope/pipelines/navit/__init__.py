"""From picture and video files to NaViT's tokens."""

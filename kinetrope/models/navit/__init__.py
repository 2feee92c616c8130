"""NaViT, the vision encoder of Muse Spark and Muse Glimmer."""

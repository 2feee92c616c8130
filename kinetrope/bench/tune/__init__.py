"""`kinetrope tune`: finding the fastest routes and tiles on the GPU at hand."""

"""DreamZero's CausalWan, which denoises a robot's next actions together with the video of their outcome."""

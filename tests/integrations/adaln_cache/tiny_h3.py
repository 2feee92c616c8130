"""A tiny diffusers H3 in the published mix of dtypes, its pipeline, and whole runs of its schedulers."""

import torch
from diffusers import MiniMaxH3Scheduler
from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3SetTimestepsStep
from diffusers.modular_pipelines.minimax_h3.modular_blocks_minimax_h3 import MiniMaxH3CoreDenoiseStep

from tests.integrations.patching import tiny_diffusers

FAST = [0.999, 0.749, 0.5, 0.25, 0.0]
# How many leading rows of video and of audio are conditions.
CONDITIONS = {"t2va": (0, 0), "fl2va": (2, 0), "ref2va-image": (2, 0), "ref2va-audio": (0, 1), "ref2va-mixed": (2, 1)}


def model(dtype=torch.bfloat16, **changes):
    built = tiny_diffusers.build("h3", **changes)
    for name, parameter in built.named_parameters():
        if name.split(".")[0] not in built._keep_in_fp32_modules:
            parameter.data = parameter.data.to(dtype)
    return built


def plain_model(**changes):
    """With the config's eps throughout, so that it is the same after saving and loading."""
    built = model(**changes)
    for module in built.modules():
        if hasattr(module, "eps"):
            module.eps = 1e-5
    return built


def schedulers(shifts=(12.0, 3.0)):
    return tuple(MiniMaxH3Scheduler(shift, shift_provided_sigmas=True) for shift in shifts)


def pipeline():
    pipe, (video, audio) = MiniMaxH3CoreDenoiseStep().init_pipeline(), schedulers()
    transformer = plain_model(in_channels=24, audio_in_channels=32)
    pipe.update_components(transformer=transformer, scheduler=video, audio_scheduler=audio)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, steps):
    generator = torch.Generator().manual_seed(0)
    prompt = {"prompt_embeds": torch.randn(1, 3, 5, generator=generator), "text_token_tags": torch.ones(3).long()}
    state = pipe(**prompt, height=32, width=32, generator=generator, num_inference_steps=steps)
    return torch.cat([state.get(name).flatten() for name in ("latents", "audio_latents")])


@torch.no_grad()
def denoise(transformer, mode="t2va", pair=None, **steps):
    """The final latents. Timesteps are assigned by diffusers' own code."""
    given, (video, audio) = tiny_diffusers.inputs("h3"), pair or schedulers()
    for scheduler in video, audio:
        scheduler.set_timesteps(**steps or {"num_inference_steps": 4})
    layout = given["video_indices"], given["audio_indices"], *CONDITIONS[mode], len(given["text_indices"])
    for time, audio_time in zip(video.timesteps, audio.timesteps, strict=True):
        times = float(time), float(audio_time), max(float(time), 0.999), 1.0
        given["timestep"], given["timestep_indices"] = MiniMaxH3SetTimestepsStep.build_row_timesteps(*layout, *times)
        velocity, audio_velocity = transformer(**given, return_dict=False)
        given["hidden_states"] = video.step(velocity, time, given["hidden_states"]).prev_sample
        given["audio_hidden_states"] = audio.step(audio_velocity, audio_time, given["audio_hidden_states"]).prev_sample
    return torch.cat([given[name].flatten() for name in ("hidden_states", "audio_hidden_states")])

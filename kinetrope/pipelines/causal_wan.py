"""DreamZero's closed loop: commit what the robot saw, then denoise its next actions and their video."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from kinetrope import _torch
from kinetrope._checks import FLOATS, check_int, check_number, check_seed, check_tensor, check_type
from kinetrope._tensors import without_autocast
from kinetrope.models.causal_wan.inputs import InputChecks, check_finite
from kinetrope.models.causal_wan.transformer import CausalWan, Conditioning
from kinetrope.models.configs import MAX_SIZE

MAX_STEPS = 1000  # the model tells no more timesteps apart
MAX_SHIFT = 1000
# The steps of 16 that run the model, for each NUM_DIT_STEPS of DreamZero's own loop.
_SCHEDULES = {
    8: (0, 1, 2, 6, 10, 13, 14, 15),
    7: (0, 1, 2, 6, 10, 14, 15),
    6: (0, 1, 5, 10, 14, 15),
    5: (0, 1, 2, 7, 12),
}
# When the last two velocities have a cosine above the first number, the second is how many steps reuse the last.
_REUSE = ((0.95, 4), (0.93, 2))
_HIGHEST = 0.9990000128746033  # 0.999 in float32, on which the truncated timesteps depend


@dataclass(frozen=True)
class _Episode:
    """What holds from one reset to the next."""

    context: Tensor
    conditioning: Conditioning
    y: Tensor | None  # for both branches
    size: tuple[int, ...]  # a latent frame's height and width
    frame: int = 0  # the first that has not been predicted

    def frames_of_y(self, start: int, count: int) -> Tensor | None:
        """Past its end, its last frames stand in."""
        return None if self.y is None else self.y.narrow(2, min(start, self.y.shape[2] - count), count).contiguous()


class CausalWanLoop:
    """Drives `batch` robots in step with each other, from encoded inputs. It holds their caches, allocated once.

    Args:
        negative_context: `[1, text_len, text_dim]`, or a row for each robot. It is needed if `guidance` is above 1.
        steps, guidance, shift: the solver's steps, the video's guidance scale, and the shift of the noise levels.
        seed: every control step starts from this seed's noise, as upstream's does.
        slide: when the window is full, drop its oldest frames instead of starting a new episode.
        sink: the first frames, which sliding never drops.
        move_sinks: keep their positions just before the window, however long it slides.
        storage: `torch.int8` or `torch.float8_e4m3fn` holds the past's keys and values in 8 bits.
        model_steps: run the model on only some steps, and reuse its last velocities on the others, which is
            approximate. It lists those steps; or is 8, 7, 6 or 5, for DreamZero's own lists; or is "dynamic", which
            skips while the velocity hardly turns.
    """

    def __init__(
        self,
        model: CausalWan,
        negative_context: Tensor | None = None,
        *,
        batch: int = 1,
        steps: int = 16,
        guidance: float = 5.0,
        shift: float = 5.0,
        seed: int = 1140,
        slide: bool = False,
        sink: int = 0,
        move_sinks: bool = False,
        storage: torch.dtype | None = None,
        model_steps: int | Sequence[int] | str | None = None,
    ) -> None:
        check_type("model", _torch.uncompiled(model), CausalWan)
        check_int("batch", batch, least=1, most=MAX_SIZE)
        check_int("steps", steps, least=1, most=MAX_STEPS)
        check_seed(seed)
        check_number("guidance", guidance)
        check_number("shift", shift)
        if not 1 / MAX_SHIFT <= shift <= MAX_SHIFT:
            raise ValueError(f"shift must be from {1 / MAX_SHIFT} to {MAX_SHIFT}, got {shift}")
        self._model, self._batch, self._guidance, self._seed = model, batch, guidance, seed
        config = model.config
        self._checks = InputChecks(config, model.patch_embedding.weight)
        if not config.num_action_per_block:
            raise ValueError("model must have layers for actions. For one that makes video alone, use VideoStream")
        self._model_steps = _choose_steps(model_steps, steps)
        self._restarts = not slide and config.max_chunk_size != -1

        self._negative = None
        if guidance > 1:
            if negative_context is None:
                raise ValueError(f"guidance={guidance} needs a negative_context, got None: pass one, or guidance=1")
            shared = isinstance(negative_context, Tensor) and negative_context.shape[:1] == (1,)
            self._checks.context("negative_context", negative_context, 1 if shared else batch)
            check_finite(negative_context=negative_context)
            self._negative = negative_context.detach().to(model.dtype, copy=True).expand(batch, -1, -1)

        final = config.video_inference_final_noise if config.decouple_inference_noise else 0.0
        self._levels = noise_levels(steps, shift, final), noise_levels(steps, shift)  # the video's, and the actions'
        self._timesteps = (1000 * torch.tensor(self._levels, dtype=torch.float64, device=model.device)[:, :-1]).long()
        streams = batch if self._negative is None else 2 * batch
        self._state = model.new_state(streams, sink=sink, move_sinks=move_sinks, storage=storage)
        self._episode: _Episode | None = None

    def reset(self) -> None:
        """Make the next step start an episode."""
        self._episode = None

    def starts_episode(self, context: Tensor) -> bool:
        """Whether a step with this prompt is an episode's first: after a reset, a full window or another prompt."""
        self._checks.context("context", context, self._batch)
        episode = self._episode
        if episode is None or (self._restarts and episode.frame >= self._model.config.window):
            return True
        return not torch.equal(context.to(self._model.dtype), episode.context)

    @torch.no_grad()
    def step(
        self,
        context: Tensor,
        latents: Tensor,
        robot_state: Tensor,
        *,
        clip_feature: Tensor | None = None,
        y: Tensor | None = None,
        noise: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """One control step. Returns the predicted video `[B, out_dim, F, H, W]` and actions `[B, A, action_dim]`.

        Both are float32 for a 16-bit model. An episode's first video begins with the frame that was observed.
        A step that is refused changes nothing, and one that is interrupted ends the episode.

        Args:
            context: `[B, text_len, text_dim]`, the prompt.
            latents: `[B, out_dim, F, H, W]`, what was observed: one frame if the step `starts_episode`, and otherwise
                at least a block, of which the newest block is used.
            robot_state: `[B, Z, max_state_dim]`, normalised.
            clip_feature, y: the current image's CLIP features and conditioning video, if the step `starts_episode`.
            noise: a block of video and a chunk of actions to start from, in place of the seed's.
        """
        model, block = self._model, self._model.config.num_frame_per_block
        episode = None if self.starts_episode(context) else self._episode
        y = y if model.config.concat_first_frame_latent else None
        self._check(episode, latents, clip_feature, y)
        self._checks.robot_state(robot_state, self._batch)
        noise = self._noise(noise, latents.shape[3:])
        # One NaN would reach the robot in every action, and stay in the cache.
        check_finite(context=context, latents=latents, robot_state=robot_state, clip_feature=clip_feature, y=y)

        self._episode = None
        with without_autocast(latents):
            if episode is None:
                episode = self._start(context, clip_feature, y, latents)
            observed = latents[:, :, -block:]
            frame = episode.frame or 1
            y = episode.frames_of_y(frame - observed.shape[2], observed.shape[2])
            clean = self._timesteps.new_zeros(1, 1)
            model(self._branches(observed), clean, episode.conditioning, state=self._state, y=y, commit=True)

            video, actions = self._denoise(episode, episode.frames_of_y(frame, block), robot_state, noise)
            self._episode = replace(episode, frame=frame + block)
            return video if episode.frame else torch.cat([observed.to(video.dtype), video], 2), actions

    def _start(self, context: Tensor, clip_feature: Tensor | None, y: Tensor | None, latents: Tensor) -> _Episode:
        self._state.reset()
        context = context.to(self._model.dtype, copy=True)  # the caller may write the next prompt over this one
        prompts = context if self._negative is None else torch.cat([context, self._negative])
        conditioning = self._model.condition(prompts, None if clip_feature is None else self._branches(clip_feature))
        return _Episode(context, conditioning, None if y is None else self._branches(y), tuple(latents.shape[3:]))

    def _denoise(
        self, episode: _Episode, y: Tensor | None, robot_state: Tensor, noise: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        video, actions = (UniPC(levels, start) for levels, start in zip(self._levels, noise, strict=True))
        robot_state, batch = self._branches(robot_state), self._batch
        computed: list[Tensor] = []  # the video's last two velocities
        resume, action_velocity = 0, actions.sample
        for step, (video_time, action_time) in enumerate(self._timesteps.T[..., None, None]):
            if step >= resume and (self._model_steps is None or step in self._model_steps):
                video_velocity, action_velocity = self._model(
                    self._branches(video.sample),
                    video_time,
                    episode.conditioning,
                    state=self._state,
                    y=y,
                    action=self._branches(actions.sample),
                    timestep_action=action_time,
                    robot_state=robot_state,
                )
                velocity = video_velocity.to(video.sample.dtype)
                guided = velocity if self._negative is None else velocity[batch:].lerp(velocity[:batch], self._guidance)
                computed = [*computed[-1:], guided]
                if self._model_steps is None and step:
                    cosine = torch.cosine_similarity(computed[0].flatten(1), guided.flatten(1)).mean().item()
                    resume = step + 1 + next((count for least, count in _REUSE if cosine > least), 0)
            video.step(computed[-1])
            actions.step(action_velocity[:batch])
        return video.sample, actions.sample

    def _branches(self, x: Tensor) -> Tensor:
        """A copy for the prompt's streams and then one for the negative prompt's."""
        return torch.cat([x.to(self._model.dtype)] * (1 if self._negative is None else 2))

    def _noise(self, given: tuple[Tensor, Tensor] | None, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        model, config = self._model, self._model.config
        dtype = torch.promote_types(model.dtype, torch.float32)
        video_shape = (self._batch, config.out_dim, config.num_frame_per_block, *size)
        if given is None:
            generator = torch.Generator(model.device)
            video, actions = (
                torch.randn(shape, generator=generator.manual_seed(self._seed), dtype=dtype, device=model.device)
                for shape in (video_shape, (self._batch, config.num_action_per_block, config.action_dim))
            )
            return video, actions
        if not isinstance(given, (tuple, list)) or len(given) != 2:
            raise TypeError(f"noise must be a pair of tensors, for the video and the actions, got {given!r:.40}")
        self._checks.shaped("noise[0]", given[0], *video_shape, why="a block of video")
        self._checks.action("noise[1]", given[1], self._batch)
        check_finite(**{"noise[0]": given[0], "noise[1]": given[1]})
        return given[0].to(dtype), given[1].to(dtype)

    def _check(self, episode: _Episode | None, latents: Tensor, clip_feature: Tensor | None, y: Tensor | None) -> None:
        config, checks = self._model.config, self._checks
        frames, block = checks.grid("latents", latents)[0], config.num_frame_per_block
        size = tuple(latents.shape[3:]) if episode is None else episode.size
        if episode is not None:
            if clip_feature is not None or y is not None:
                raise ValueError("clip_feature and y belong to an episode's first step: leave them out, or reset()")
            why = "at least a block, of the size that the episode began with"
            checks.shaped("latents", latents, self._batch, config.out_dim, max(frames, block), *size, why=why)
            return

        needed = {"clip_feature": (clip_feature, config.model_type == "i2v"), "y": (y, config.in_dim > config.out_dim)}
        if missing := [name for name, (value, wanted) in needed.items() if wanted and value is None]:
            raise ValueError(f"this step starts an episode (see starts_episode), so it needs {' and '.join(missing)}")
        checks.shaped("latents", latents, self._batch, config.out_dim, 1, *size, why="one frame starts an episode")
        checks.clip_feature(clip_feature, self._batch)
        if y is not None:
            check_tensor("y", y, FLOATS, "B,C,F,H,W")
            checks.y(y, latents, max(y.shape[2], block))


def _choose_steps(model_steps: int | Sequence[int] | str | None, steps: int) -> Sequence[int] | None:
    """None leaves it to the velocities."""
    if model_steps == "dynamic":
        return None
    if model_steps is None or model_steps == steps:
        return range(steps)
    if isinstance(model_steps, int) and steps == 16 and model_steps in _SCHEDULES:
        return _SCHEDULES[model_steps]
    if isinstance(model_steps, list | tuple | range) and 0 in model_steps:
        for step in model_steps:
            check_int("each of model_steps", step, least=0, most=steps - 1)
        return tuple(model_steps)
    raise ValueError(
        f"model_steps must list steps, 0 among them, or be 'dynamic', or with steps=16 be 8, 7, 6 or 5, "
        f"got {model_steps!r:.80}"
    )


def noise_levels(steps: int, shift: float, final: float = 0.0) -> list[float]:
    """`steps + 1` levels, falling from nearly 1 to `final`."""
    even = [_HIGHEST * (1 - step / steps) for step in range(steps + 1)]
    levels = [shift * level / (1 + (shift - 1) * level) for level in even]
    if not 0 <= final < levels[0]:
        raise ValueError(f"video_inference_final_noise must be below the first level, {levels[0]:.4f}, got {final}")
    return [level * (levels[0] - final) / levels[0] + final for level in levels] if final else levels


class UniPC:
    """Second-order UniPC for flow matching (Zhao et al., 2023), in its data-prediction form.

    It takes a `sample` down through the levels. Its coefficients are Python floats, so nothing waits for a GPU.
    """

    def __init__(self, levels: Sequence[float], sample: Tensor) -> None:
        self.sample = sample
        self._levels = levels
        log_snr = [math.log((1 - level) / level) if level else math.inf for level in levels]
        self._lengths = [after - before for before, after in pairwise(log_snr)]  # of each move
        # The weight of the clean estimate in each first-order move.
        self._gains = [(end - 1) * math.expm1(-length) for end, length in zip(levels[1:], self._lengths, strict=True)]
        self._step = 0
        self._clean: list[Tensor] = []  # the last two estimates of the clean sample
        self._first_order = sample  # the last move, before its second-order term

    def step(self, velocity: Tensor) -> None:
        """Given the model's velocity at `sample`, correct the move that led there, and make the next."""
        step, levels = self._step, self._levels
        clean = self.sample.sub(velocity, alpha=levels[step])
        corrected = self._corrected(clean) if step else self.sample
        self._clean = [*self._clean[-1:], clean]

        gain = self._gains[step]
        self.sample = self._first_order = (corrected * (levels[step + 1] / levels[step])).add_(clean, alpha=gain)
        if 0 < step < len(levels) - 2:
            self.sample = self._first_order.add(self._slope(step), alpha=gain / 2)
        self._step += 1

    def _corrected(self, clean: Tensor) -> Tensor:
        move = self._step - 1
        gain, surprise = self._gains[move], clean - self._clean[-1]
        if move == 0:
            return self._first_order.add(surprise, alpha=gain / 2)
        h = self._lengths[move]
        decay = math.expm1(-h)
        g1 = -decay / h - 1
        g2 = -g1 / h - 0.5
        rho1 = (g1 - 2 * g2) / (decay * (1 + self._lengths[move - 1] / h))
        rho2 = g1 / decay - rho1
        return self._first_order.add(self._slope(move), alpha=gain * rho1).add_(surprise, alpha=gain * rho2)

    def _slope(self, move: int) -> Tensor:
        """How much the clean estimate would change over this move, at the rate of the one before."""
        return (self._clean[1] - self._clean[0]) * (self._lengths[move] / self._lengths[move - 1])

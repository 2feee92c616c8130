"""CausalWan for one stream in float64, on the published tensors: a list of every frame, and a row for every token."""

import torch
import torch.nn.functional as F


def angles(positions, width):
    positions = torch.as_tensor(positions, dtype=torch.float64)
    return positions[:, None] * 10000 ** (-torch.arange(0, width, 2).double() / width)


class PlainStream:
    def __init__(self, config, weights, context, clip_feature=None, sink=0, move_sinks=False):
        self.config, self.sink, self.move_sinks = config, sink, move_sinks
        self.w = {name: weight.double() for name, weight in weights.items()}
        self.frames = [[] for _ in range(config.num_layers)]
        hidden = F.gelu(self.linear("text_embedding.0", context.double()), approximate="tanh")
        self.prompts = {"": self.linear("text_embedding.2", hidden)}
        if clip_feature is not None:
            hidden = F.gelu(self.linear("img_emb.proj.1", self.norm(clip_feature.double(), "img_emb.proj.0", 1e-5)))
            self.prompts["_img"] = self.norm(self.linear("img_emb.proj.3", hidden), "img_emb.proj.4", 1e-5)

    def linear(self, name, x):
        if f"{name}.W" in self.w:
            return x @ self.w[f"{name}.W"][0] + self.w[f"{name}.b"][0]
        return x @ self.w[f"{name}.weight"].T + self.w[f"{name}.bias"]

    def two_layers(self, name, x):
        return self.linear(f"{name}.layer2", self.linear(f"{name}.layer1", x).relu())

    def norm(self, x, name=None, eps=None):
        affine = (self.w.get(f"{name}.weight"), self.w.get(f"{name}.bias"))
        return F.layer_norm(x, x.shape[-1:], *affine, eps or self.config.eps)

    def heads(self, attention, part, x):
        x = self.linear(f"{attention}.{part}", x)
        if part[0] != "v" and self.config.qk_norm:
            rms = (x.square().mean(-1, keepdim=True) + self.config.eps).sqrt()
            x = x / rms * self.w[f"{attention}.norm_{part}.weight"]
        return x.unflatten(1, (self.config.num_heads, -1))

    def attend(self, q, k, v):
        scores = torch.einsum("qhd,khd->hqk", q, k) / self.config.head_dim**0.5
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)

    def __call__(self, latents, timestep, y=None, action=None, timestep_action=None, robot_state=None, commit=False):
        c, w, start = self.config, self.w, len(self.frames[0])
        video = (latents if y is None else torch.cat([latents, y])).double()
        grid = F.conv3d(video, w["patch_embedding.weight"], w["patch_embedding.bias"], stride=c.patch_size)
        _, count, rows, columns = grid.shape
        x, length = grid.flatten(1).T, count * c.frame_seqlen
        places = [(start + f, i, j) for f in range(count) for i in range(rows) for j in range(columns)]
        side = 2 * (c.head_dim // 6)
        sections = (c.head_dim - 2 * side, side, side)
        theta = torch.cat([angles([place[axis] for place in places], sections[axis]) for axis in range(3)], 1)
        times = timestep.repeat_interleave(c.frame_seqlen)
        if action is not None:
            a, z, block = len(action), len(robot_state), max(0, (start - 1) // c.num_frame_per_block)
            phase = angles(timestep_action, c.dim)
            hidden = torch.cat([self.linear("action_encoder.W1", action.double()), phase.sin(), phase.cos()], 1)
            encoded = self.linear("action_encoder.W3", F.silu(self.linear("action_encoder.W2", hidden)))
            x = torch.cat([x, encoded, self.two_layers("state_encoder", robot_state.double())])
            theta = torch.cat([theta, *(angles([block * n + i for i in range(n)], c.head_dim) for n in (a, z))])
            times = torch.cat([times, timestep_action, timestep_action[[i * (a // z) for i in range(z)]]])
        phase = angles(times, c.freq_dim)
        e = self.linear("time_embedding.0", torch.cat([phase.cos(), phase.sin()], 1))
        e = self.linear("time_embedding.2", F.silu(e))
        e6 = self.linear("time_projection.1", F.silu(e)).unflatten(1, (6, -1))

        def rotate(x, theta=theta):
            pairs = torch.view_as_complex(x.unflatten(2, (-1, 2)))
            return torch.view_as_real(pairs * (1j * theta[:, None]).exp()).flatten(2)

        for i, frames in enumerate(self.frames):
            own, cross = f"blocks.{i}.self_attn", f"blocks.{i}.cross_attn"
            m = (w[f"blocks.{i}.modulation"] + e6).unbind(1)
            q, k, v = (self.heads(own, part, self.norm(x) * (1 + m[1]) + m[0]) for part in "qkv")
            pairs, oldest = torch.stack([rotate(k), v]), start + count - (c.window - self.sink)
            past = [frame for g, frame in enumerate(frames) if g < self.sink or g >= oldest]
            if self.move_sinks:
                later = F.pad(angles([max(0, start + count - c.window)], sections[0]), (0, side))
                past[: self.sink] = [torch.stack([rotate(key, later), value]) for key, value in past[: self.sink]]
            x = x + m[2] * self.linear(f"{own}.o", self.attend(rotate(q), *torch.cat([*past, pairs], 1)))
            if commit:
                frames.extend(pairs[:, :length].split(c.frame_seqlen, 1))
            q = self.heads(cross, "q", self.norm(x, f"blocks.{i}.norm3") if c.cross_attn_norm else x)
            attended = sum(
                self.attend(q, self.heads(cross, f"k{kind}", tokens), self.heads(cross, f"v{kind}", tokens))
                for kind, tokens in self.prompts.items()
            )
            x = x + self.linear(f"{cross}.o", attended)
            hidden = self.linear(f"blocks.{i}.ffn.0", self.norm(x) * (1 + m[4]) + m[3])
            x = x + m[5] * self.linear(f"blocks.{i}.ffn.2", F.gelu(hidden, approximate="tanh"))

        shift, scale = w["head.modulation"][0, :, None] + e
        cells = self.linear("head.head", self.norm(x) * (1 + scale) + shift)[:length].T.unflatten(1, grid.shape[1:])
        velocity, (_, tall, wide) = torch.empty_like(latents, dtype=torch.float64), c.patch_size
        for spot, channels in enumerate(cells.split(c.out_dim)):
            velocity[:, :, spot // wide :: tall, spot % wide :: wide] = channels
        return velocity, None if action is None else self.two_layers("action_decoder", x[length : length + a])

"""AdaLN, the gated residual, and the two fused."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType

from kinetrope import ops
from kinetrope.bench import formulas, peers
from kinetrope.bench.accuracy import Function, Tokenwise
from kinetrope.bench.workloads.problem import Filler, Problem, bytes_of


@dataclass(frozen=True)
class AdaLN:
    tokens: int
    width: int
    batch: int = 1
    norm: str | None = "layer"
    residual: bool = False
    conditioning: str | None = None  # "shared", "sample", "frame" or "index"
    rows: int = 1  # frames, or rows of the indexed table
    weight: bool = False
    bias: bool = False

    @property
    def shape(self) -> str:
        return f"{self.batch}×{self.tokens}×{self.width}"

    def build(self, fill: Filler) -> Problem:
        if self.norm is None and not self.residual:
            raise ValueError("norm may be none only with residual=true")
        given = {"x": fill.normal(self.batch, self.tokens, self.width, mean=0.5)}
        if self.residual:
            given["branch"] = fill.normal(*given["x"].shape)
        if self.conditioning is not None:
            leading = {"shared": (), "sample": (self.batch,), "frame": (self.batch, self.rows), "index": (self.rows,)}
            if self.conditioning not in leading:
                raise ValueError(f"conditioning must be one of {', '.join(leading)} or none, got {self.conditioning!r}")
            table = fill.normal(*leading[self.conditioning], 6, self.width, std=0.5)  # as models hold it
            vectors = ["gate"] * self.residual + ["scale", "shift"] * (self.norm is not None)
            given.update(zip(vectors, table.unbind(-2), strict=False))
        if self.norm is not None:
            given.update(
                {name: fill.normal(self.width, mean=1, std=0.3) for name in ("weight", "bias") if getattr(self, name)}
            )
        index = fill.integers(self.rows, self.tokens).sort().values if self.conditioning == "index" else None

        function = "adaln" if not self.residual else "gated_residual" if self.norm is None else "residual_adaln"
        options = {} if self.norm is None else {"norm": self.norm}
        names = tuple(given)

        def calling(library: ModuleType, tokens: slice = slice(None)) -> Function:
            call = partial(getattr(library, function), index=None if index is None else index[tokens], **options)
            return lambda *inputs: call(**{name: inputs[place] for place, name in enumerate(names)})

        outputs = self.residual + (self.norm is not None)
        return Problem(
            tuple(given.values()),
            calling(ops),
            calling(formulas),
            least_bytes=bytes_of(*given.values(), index) + outputs * bytes_of(given["x"]),
            tokenwise=None
            if self.conditioning == "frame"
            else Tokenwise(1 + self.residual, partial(calling, formulas)),
            peers=peers.for_adaln(list(given), self.norm, given["x"]),
            backward_kernel=True,
        )

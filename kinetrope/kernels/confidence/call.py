"""The arguments of `token_confidence`, which `kinetrope.ops` explains."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class ConfidenceCall:
    """It returns the probabilities, and then the tokens."""

    logits: Tensor
    temperature: float

    @property
    def row_axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The sizes and strides that locate a row, innermost first, with neighbours joined where they can be."""
        sizes: list[int] = []
        strides: list[int] = []
        for size, stride in reversed(list(zip(self.logits.shape[:-1], self.logits.stride(), strict=False))):
            if sizes and stride == sizes[-1] * strides[-1]:
                sizes[-1] *= size
            elif size != 1:
                sizes.append(size)
                strides.append(stride)
        # The outermost size is never read, and passing it would make Triton recompile for some lengths.
        return (*sizes[:-1], 0), tuple(strides) or (0,)

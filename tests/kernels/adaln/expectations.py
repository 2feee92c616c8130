from tests.kernels.expected import Expected

LARGEST = ["residual_adaln:h3"]
EXPECTED = dict.fromkeys(("adaln", "gated_residual", "residual_adaln"), Expected(backward=True, issue_share=0.5))

from tests.kernels.expected import Expected

LARGEST = ["activation:waypoint"]
EXPECTED = {"activation": Expected(issue_share=0.5)}

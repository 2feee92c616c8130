from tests.kernels.expected import Expected

LARGEST = ["quantize:waypoint/int8", "quantized_linear:dreamzero/int8"]
EXPECTED = {"quantize": Expected(issue_share=0.8), "quantized_linear": Expected(streams=False, tensor_cores=True)}

from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import kinetrope
from kinetrope.models import NaViT, NaViTConfig
from kinetrope.models.navit.encoder import make_packing

TINY = NaViTConfig(
    hidden_size=16,
    num_attention_heads=2,
    intermediate_size=24,
    num_hidden_layers=2,
    patch_size=2,
    pos_emb_height=3,
    pos_emb_width=5,
    projector_hidden_size=8,
)


def mixed(device="cpu"):
    return [torch.randn(shape, device=device) for shape in ((3, 8, 12), (4, 3, 4, 8), (3, 4, 4))]


class Outputs(TorchDispatchMode):
    """The size of each tensor that torch makes."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.sizes += [x.numel() for x in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(x)]
        return result


def test_the_default_is_the_published_tower():
    model = NaViT(device="meta")
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9, 2) == 1.89
    assert [i for i, layer in enumerate(model.layers) if layer.full] == [*range(3, 48, 4), 49]
    assert model.config.count_tokens((3, 1092, 1932)) == 2691
    assert model.config.count_tokens((96, 3, 252, 448)) == 6912


def test_inputs_do_not_interact_and_an_image_is_a_still_clip():
    model, (image, clip, dot) = NaViT(TINY), mixed()
    alone = [model([vision]) for vision in (image.expand(2, -1, -1, -1), clip[:2], clip[2:], dot)]
    assert_close(model([image, clip, dot]), torch.cat(alone))


def test_an_empty_list_gives_no_tokens():
    model = NaViT(replace(TINY, projection=True), dtype=torch.bfloat16)
    assert_close(model([]), torch.empty(0, 8, dtype=torch.bfloat16))
    assert model.project(model([])).shape == (0, 8192)


@pytest.mark.parametrize("order", ["reference", "raster"])
@pytest.mark.parametrize(("height", "width"), [(2, 2), (8, 6), (2, 22)])
def test_a_table_that_is_not_square(order, height, width):
    model = NaViT(replace(TINY, position_order=order))
    plan = model.plan([torch.empty(3, 2 * height, 2 * width)])
    size = (width, height) if order == "reference" else (height, width)
    points = F.affine_grid(torch.eye(2, 3)[None], (1, 1, *size), align_corners=False)
    sampled = F.grid_sample(model.position_table.T.view(1, -1, 3, 5), points, align_corners=False)
    assert_close(model._positions(plan)[plan.rows], sampled[0].flatten(1).T)

    raster = torch.arange(height * width).view(height, width)
    windows = [raster[y : y + 3, x : x + 5].flatten() for y, x in product(range(0, height, 3), range(0, width, 5))]
    assert torch.equal(plan.order, torch.cat(windows))
    assert plan.windows.cu_seqlens.diff().tolist() == [len(window) for window in windows]


def test_a_plan_is_made_once_for_a_set_of_sizes():
    model = NaViT(TINY)
    make_packing.cache_clear()
    for visions in (mixed(), mixed(), mixed()[:1], mixed()):
        model(visions)
    assert make_packing.cache_info().misses == 2


def test_planning_reads_no_tensor_and_its_steps_do_not_grow_with_the_picture():
    # Reading a meta tensor raises, where reading a GPU's would wait.
    steps = []
    for side in (2, 4000):
        with Outputs() as made:
            make_packing.__wrapped__(TINY, ((1, side, side), (3, 2, 6)), torch.device("meta"))
        steps.append(len(made.sizes))
    assert steps[0] == steps[1]
    assert NaViT(TINY, device="meta")(mixed("meta")).shape == (11, 8)


def test_sampling_positions_makes_nothing_larger_than_its_result():
    model = NaViT(TINY)
    plan = model.plan([torch.empty(3, 40, 40)])
    with Outputs() as made:
        positions = model._positions(plan)
    assert max(made.sizes) == positions.numel()


def test_gradients_on_the_kernels_after_a_plan_made_for_inference(launches):
    model, visions = NaViT(TINY).requires_grad_(), [torch.randn(3, 4, 12)]
    make_packing.cache_clear()
    with torch.inference_mode():
        model.plan(visions)

    def gradients():
        return torch.autograd.grad(model(visions).square().mean(), list(model.parameters()))

    with kinetrope.backend("torch"):
        expected = gradients()
    assert_close(gradients(), expected)
    assert any("backward" in launch.name for launch in launches)


@pytest.mark.slow
def test_it_compiles_and_with_a_plan_whole():
    model, visions = NaViT(TINY), mixed()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(visions, plan=model.plan(visions)), model(visions))
    assert_close(torch.compile(model, backend="eager")(visions), model(visions))


@pytest.mark.gpu
def test_it_is_captured_with_a_plan_and_never_waits():
    model, visions = NaViT(TINY, device="cuda"), mixed("cuda")
    expected = model(visions)
    make_packing.cache_clear()
    torch.cuda.set_sync_debug_mode("error")
    try:
        plan = model.plan(visions)
        model(visions)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match="pass plan="):
            model(visions)
        tokens = model(visions, plan=plan)
    graph.replay()
    assert_close(tokens, expected)


@pytest.mark.parametrize(
    ("visions", "error", "message"),
    [
        (torch.zeros(2, 3, 4, 4), TypeError, "must be a list"),
        ([torch.zeros(3, 4, 4), "cat.png"], TypeError, r"visions\[1\] must be a tensor"),
        ([torch.zeros(3, 4, 4, dtype=torch.uint8)], TypeError, "got torch.uint8"),
        ([torch.zeros(4, 4, 3)], ValueError, r"visions\[0\]: expected an image \[3,h,w\]"),
        ([torch.zeros(0, 3, 4, 4)], ValueError, "not empty"),
        ([torch.zeros(3, 4, 6)], ValueError, r"multiples of 4, got \[3, 4, 6\]"),
        ([torch.zeros(3, 3, 4, 4)], ValueError, "a multiple of 2 frames"),
    ],
)
def test_bad_inputs(visions, error, message):
    with pytest.raises(error, match=message):
        NaViT(TINY)(visions)


def test_another_plan_and_a_missing_projection_are_refused():
    model, wide = NaViT(TINY), torch.zeros(3, 4, 8)
    for plan in (model.plan([wide.mT]), NaViT(replace(TINY, position_order="raster")).plan([wide])):
        with pytest.raises(ValueError, match="plan must come from"):
            model([wide], plan=plan)
    with pytest.raises(ValueError, match="projection=True"):
        model.project(model([wide]))

"""Each layer is a module in its own right: it can be hooked, compiled and checkpointed alone."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.models.llada2 import tiny as llada2
from tests.models.waypoint import tiny as waypoint


def world_model():
    model = waypoint.waypoint()
    latents, controls = torch.randn(1, *model.config.latent_shape), torch.randn(1, model.config.n_buttons + 3)
    return model, model.blocks, model.new_state, partial(model, latents, 0.3, controls)


def language_model():
    model = llada2.model(num_hidden_layers=2)
    return model, model.layers, partial(model.new_state, block_length=4), partial(model, llada2.ids(1, 8))


pytestmark = pytest.mark.parametrize("build", [world_model, language_model])


def after_a_commit(new_state, call):
    state = new_state()
    with torch.no_grad():
        assert call(state=state, commit=True) is None
    return call(state=state)


def test_hooks_fire_on_every_layer_and_can_change_its_result(build):
    _, layers, new_state, call = build()
    fired = []
    for layer in layers:
        layer.register_forward_hook(lambda module, given, out: fired.append(module))
    plain = after_a_commit(new_state, call)
    assert fired == [*layers, *layers]
    layers[1].register_forward_pre_hook(lambda module, given: (given[0]._replace(branch=None), *given[1:]))
    assert not torch.allclose(after_a_commit(new_state, call), plain)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["eager", pytest.param("aot_eager", marks=pytest.mark.thorough)])
def test_each_layer_compiles_alone(build, compiler):
    _, layers, new_state, call = build()
    expected, counter = after_a_commit(new_state, call), CompileCounterWithBackend(compiler)
    torch.compiler.reset()
    for layer in layers:
        layer.compile(fullgraph=True, backend=counter)
    assert_close(after_a_commit(new_state, call), expected)
    assert 0 < counter.frame_count <= 2 * len(layers)


def test_checkpointed_layers_give_the_same_gradients(build):
    model, layers, new_state, call = build()
    weights = list(model.requires_grad_().parameters())

    def gradients():
        return torch.autograd.grad(after_a_commit(new_state, call).square().sum(), weights, materialize_grads=True)

    expected, runs = gradients(), []
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    assert_close(gradients(), expected, rtol=0, atol=0)
    assert expected[0].any() and len(runs) == 3  # the commit, the pass, and the pass again

"""CUDA graphs on the CPU, with the properties that make the real ones easy to misuse.

A capture changes no memory and computes nothing, and fails on a read by the host. A replay runs no Python of the
captured code: it repeats the recorded operators, with their recorded numbers, on the same memory. Graphs that share
a pool spoil each other's outputs.
"""

import sys
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kinetrope.runtime.context import context

HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__", "tensor"}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in HOST_READS:
            raise RuntimeError(f"{func.__name__} is not permitted when a stream is capturing")
        return func(*args, **kwargs or {})


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.made, self.overwritten, self.neighbours, self.replays = [], [], [], [self], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [named[a.name] for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in tensors_in(written)]
        result = func(*args, **kwargs)
        given = {address(tensor) for tensor in tensors_in((args, kwargs))}
        fresh = [None if address(tensor) in given else tensor.detach() for tensor in tensors_in(result)]
        if torch.Tag.inplace_view not in func.tags and (written or any(tensor is not None for tensor in fresh)):
            self.calls.append((func, *tree_map_only(Tensor, Tensor.detach, (args, kwargs)), fresh))
            self.made += tensors_in(fresh)
        return result

    def spoil(self):
        for tensor in self.made:
            tensor.untyped_storage().fill_(255)

    def replay(self):
        self.replays += 1
        for graph in self.neighbours:
            graph.spoil()
        for func, args, kwargs, places in self.calls:
            for place, value in zip(places, tensors_in(func(*args, **kwargs)), strict=True):
                if func.namespace == "_c10d_functional":  # a real graph holds the wait for a collective too
                    torch.ops._c10d_functional.wait_tensor(value)
                if place is not None:
                    place.copy_(value)


def install(monkeypatch):
    """Returns the list that captured graphs will join."""
    graphs = []

    @contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        graph.stream = stream
        with NoHostReads(), graph:
            yield
        for tensor, before in reversed(graph.overwritten):
            tensor.copy_(before)
        graph.spoil()
        graphs.append(graph)
        if pool is not None:
            pool.append(graph)
            graph.neighbours = pool

    fakes = {"CUDAGraph": Graph, "graph": capture, "graph_pool_handle": list}
    fakes |= {"current_device": lambda: "fake", "device": nullcontext}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr("kinetrope.pipelines.graphs._new_stream", object)
    # The ops look at CPU tensors to save work. Make them behave as they do on a GPU.
    for name, module in list(sys.modules.items()):
        if name.startswith("kinetrope.") and "is_readable" in vars(module):
            monkeypatch.setattr(module, "is_readable", lambda tensor: False)
    monkeypatch.setattr("kinetrope.runtime.routes.numba_obstacle", lambda: "a graph cannot hold them")
    monkeypatch.setattr(context, "plans", {})
    return graphs

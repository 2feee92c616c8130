from contextlib import ExitStack

import pytest


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    """Starts a server on loopback. Returns its app, which has its `link`."""
    from kinetrope.server import PlayApp  # here, so that without its extra only this folder is skipped
    from kinetrope.server.app import serving

    def start(model=None, picture=None, **options):
        app = PlayApp(**options)
        if model is not None:
            app.load(model, picture=picture)
        app.link = f"{stack.enter_context(serving(app, '127.0.0.1', 0))}/{app.token}/"
        return app

    return start


@pytest.fixture
def join(stack):
    from scripts.play_client import Client

    def connect(app, state="ready", **options):
        client = stack.enter_context(Client(app.link, **options))
        client.wait_until(state)
        return client

    return connect

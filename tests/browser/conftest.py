import socket
import threading
from types import SimpleNamespace

import pytest
import uvicorn

from tests.support.browser import chromium, new_page
from tests.support.waiting import wait_for


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page = new_page(browser)
    yield page
    page.context.close()


@pytest.fixture
def readers_page(browser):
    """A second user's page."""
    page = new_page(browser)
    yield page
    page.context.close()


@pytest.fixture(scope="package")
def address():
    """Where the plugin's application is served, without the rest of Airflow."""
    from airflow_provider_xtrain.ui.app import app

    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture
def overrides(page):
    """The application's dependencies, with a user who may do anything. The test fails if the page throws."""
    from airflow_provider_xtrain.ui import permissions
    from airflow_provider_xtrain.ui.app import app

    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack))
    rights = SimpleNamespace(may_edit=lambda _: True, may_read=lambda _: True)
    app.dependency_overrides = {
        permissions.may_read_tasks: lambda: None,
        permissions.may_read_logs: lambda: None,
        permissions.Rights: lambda: rights,
    }
    yield app.dependency_overrides
    page.goto("about:blank")
    app.dependency_overrides = {}
    assert errors == []

import subprocess
import sys

LOAD = """
import sys
from airflow.sdk.plugins_manager import _load_providers_plugins
plugins, _ = _load_providers_plugins()
print(*(view["name"] for plugin in plugins if plugin.name == "xtrain" for view in plugin.external_views))
print(*sorted(name for name in sys.modules if name.startswith("airflow_provider_xtrain.")))
"""


def test_airflow_finds_the_tab_without_importing_its_server():
    output = subprocess.run([sys.executable, "-c", LOAD], capture_output=True, text=True, check=True).stdout
    tabs, modules = output.splitlines()[-2:]
    assert tabs == "Training"
    assert [name.partition(".")[2] for name in modules.split()] == ["provider", "ui", "ui.plugin"]

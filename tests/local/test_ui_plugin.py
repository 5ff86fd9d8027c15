import subprocess
import sys

LOAD = """
import sys
import airflow_provider_xtrain.ui.plugin
print(*sorted(name.partition(".")[2] for name in sys.modules if name.startswith("airflow_provider_xtrain.")))
"""


def test_loading_the_plugin_imports_nothing_of_its_server():
    output = subprocess.run([sys.executable, "-c", LOAD], capture_output=True, text=True, check=True).stdout
    assert set(output.splitlines()[-1].split()) - {"provider"} == {"ui", "ui.plugin"}

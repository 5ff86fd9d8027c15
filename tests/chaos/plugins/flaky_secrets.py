"""A secrets back end that reads connections from a folder, and fails while that holds a file named `down`."""

from pathlib import Path

from airflow.secrets import BaseSecretsBackend


class FlakySecrets(BaseSecretsBackend):
    def __init__(self, folder, **_):
        super().__init__()
        self.folder = Path(folder)

    def get_conn_value(self, conn_id, **_):
        if (self.folder / "down").exists():
            raise ConnectionError("the secrets back end does not answer")
        file = self.folder / conn_id
        return file.read_text() if file.exists() else None

    def get_variable(self, key, **_):
        return None

"""An Airflow that asks for logins. Each user's password is their name."""

import json
import os
from pathlib import Path

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager

ROLES = {"owner": "admin", "editor": "user", "reader": "viewer"}


class PerDagAuthManager(SimpleAuthManager):
    """Real logins, and one rule: the DAG `private` is its owner's alone."""

    def is_authorized_dag(self, *, user, details=None, **others):
        if details and details.id == "private" and user.username != "owner":
            return False
        return super().is_authorized_dag(user=user, details=details, **others)


def login_settings(home):
    (home / "passwords.json").write_text(json.dumps({name: name for name in ROLES}))
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])),
        "AIRFLOW__CORE__AUTH_MANAGER": "tests.browser.auth.PerDagAuthManager",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "False",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(f"{name}:{role}" for name, role in ROLES.items()),
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(home / "passwords.json"),
        "AIRFLOW__XTRAIN__STORAGE": str(home / "runs"),
    }


def logged_in_as(airflow, name):
    reply = airflow.http.post("/auth/token", json={"username": name, "password": name})
    return {"Authorization": f"Bearer {reply.json()['access_token']}"}

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class PerDagAuthManager(SimpleAuthManager):
    """Real logins, and one rule: the DAG `private` is its owner's alone."""

    def is_authorized_dag(self, *, user, details=None, **others):
        if details and details.id == "private" and user.username != "owner":
            return False
        return super().is_authorized_dag(user=user, details=details, **others)

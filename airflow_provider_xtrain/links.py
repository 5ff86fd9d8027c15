"""The button on a task's page that opens its job in Ray's dashboard."""

from airflow.sdk import BaseOperator, BaseOperatorLink


class RayJobLink(BaseOperatorLink):
    """Airflow asks for a link only when a task ends, so the operator also pushes it to `xcom_key` at the start."""

    @property
    def name(self) -> str:
        return "Ray job"

    def get_link(self, operator: BaseOperator, *, ti_key: object) -> str:
        return getattr(operator, "_job_page", "")

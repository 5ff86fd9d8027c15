"""The Training tab and a DAG's Training runs tab: an Airflow plugin, its endpoints and its pages."""

"""The Training tab: an Airflow plugin, one endpoint and a page."""

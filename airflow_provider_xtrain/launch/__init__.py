"""Put a run on a cluster and watch it. No Airflow, and no Ray import."""

"""What runs on the cluster. No Airflow. docs/architecture.md shows how its processes fit together."""

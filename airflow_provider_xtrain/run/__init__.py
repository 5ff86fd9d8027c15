"""What a run is: its spec, its journal and the decisions drawn from them. No Airflow, Ray or torch."""

"""The example pipeline in dags/, as it is shipped."""


def test_the_pipeline_publishes_a_model_despite_a_failure_in_the_middle(airflow):
    run = airflow.run("digits_pipeline", trials=2, epochs=4, evaluate_at=[2], fail_once_at_epoch=3)
    run.finish()

    trained, tuned, final = run.xcom("train"), run.xcom("tune"), run.xcom("finetune")
    assert trained["attempt_count"] == 2
    assert run.stored("train").journal.state.spec.config["tuned"]["lr"] == tuned["best_config"]["lr"]
    assert final["metrics"]["accuracy"] > 0.85
    assert f"Starting warm from {trained['best_checkpoint']}" in run.log("finetune")

    handed_out = run.xcom("landed", map_index=0)
    assert handed_out["step"] == 2  # taken while the run was between its two tries
    assert run.stored("train").store.files(handed_out["checkpoint"].removeprefix(f"{trained['run_uri']}/"))
    assert run.xcom("evaluate", map_index=0)["metrics"]["accuracy"] == handed_out["metrics"]["accuracy"]

    (event,) = airflow.api("GET", "assets/events", params={"source_run_id": run.run_id})["asset_events"]
    assert (event["extra"]["checkpoint"], event["extra"]["metrics"]) == (final["checkpoint"], final["metrics"])

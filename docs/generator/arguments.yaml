# What each argument means, in the groups and the order of docs/reference.md. Run `make docs` after an edit.
# Names and defaults come from run/arguments/spec.py and from the sensors' signatures. Links start at docs/.

operators:
  The six to start with:
    entrypoint: The training function, as `"module:function"`. Only the cluster imports it
    code_dir: The folder to [ship to the cluster](#what-is-shipped), relative to the DAG file
    config: A dict of plain data for the function. It is stored, so keep secrets out
    num_workers: How many workers train, by default one. `(min, max)` makes the training elastic
    use_gpu: Give each worker a GPU
    metric: The reported value that ranks checkpoints and trials. A nested one is `"val/loss"`

  Scripts and Ray programs:
    script: A [`torchrun` script](scripts.md), in place of `entrypoint`
    ray_script: A [Ray program](ray-programs.md), in place of `entrypoint`
    args: The command line of either, as a list
    resume_args: Added to a script's `args` on a resume
    warm_start_args: Added on a [warm start](scripts.md#warm-starts)
    checkpoint_glob: Which files are [a script's saves](scripts.md#name-the-saves)
    checkpoint_marker: The file that marks a save as complete
    exclude: Paths of the working folder that are not stored
    metric_patterns: Reads [metrics from printed lines](scripts.md#metrics)

  Data and secrets:
    inputs: Files to [put in the working folder](data.md#files)
    datasets: Tables to [read through Ray Data](data.md#tables)
    resume_from_checkpoint: A checkpoint to [start from](pipelines.md#hand-a-checkpoint-on), or `"previous"`
    secret_env: Variables [from Airflow's secrets](deployment.md#secrets-for-training-code)

  Cluster and storage:
    storage: An S3 URI, a shared folder or an fsspec URL. Unset, `[xtrain] storage` applies
    aws_conn_id: The connection for S3. Unset, boto3 finds credentials
    forward_credentials: Send Airflow's AWS keys [with the job](deployment.md#secrets)
    ray_conn_id: The cluster's [connection](deployment.md#the-connection)
    ray_address: Replaces that connection's address
    kuberay: Makes [a cluster for each attempt](kuberay.md)
    kubernetes_conn_id: The connection for `kuberay`
    resources_per_worker: 'As in Ray, such as `{"GPU": 0.5, "CPU": 4}`'
    entrypoint_resources: Reserved for the job's own processes, which otherwise run on the head
    runtime_env: Ray's runtime environment. Ray expands `$NAME` in its `env_vars`
    trainer: A [trainer class](pipelines.md#frameworks) other than `TorchTrainer`
    trainer_options: The trainer's back end, callbacks and placement

  What is kept:
    metric_mode: '`"min"` or `"max"`. Unset, it [follows from the metric''s name](checkpoints.md#which-are-kept)'
    keep_checkpoints: How many checkpoints stay. Unset, the latest two and the best
    keep_every_steps: Also keep the first checkpoint at or after each multiple of this
    keep_runs: How many [finished runs stay](lifecycle.md#deleting-runs)
    keep_artifacts: Store the working folder at the end. Unset, only for scripts, Ray programs, and trainings without a checkpoint
    background_upload: Let `report()` return before the commit

  Failures and changes:
    max_failures: How often workers are [restarted inside a job](retries.md#restarts-inside-a-job)
    max_errored_trials: How many trials may fail in a green task
    on_nan: What [a NaN loss](lifecycle.md#when-the-loss-turns-nan) does
    on_change: What [changed settings](retries.md#fix-a-bug-and-go-on) do
    may_change: The settings that may change on a resume
    on_finished: What [clearing a finished task](lifecycle.md#go-on) does

  Time limits:
    max_train_time: After this long, the training [ends as a success](lifecycle.md#end-early)
    schedule_timeout: The longest wait for resources. None means no limit
    stall_timeout: When workers [count as hung](hangs.md)
    orphan_timeout: How long a job runs unwatched. `"auto"` is 6 hours, or 30 minutes with `kuberay`. None means no limit
    stop_timeout: How long [a stop](retries.md#stopping) waits for the last save

  Airflow:
    deferrable: Watch the job from the triggerer, which is [the default](#airflows-configuration)
    poll_interval: Replaces `[xtrain] poll_interval`
    multiple_outputs: Each key of the result is also an XCom

  Only XTuneOperator:
    search_space: The [distributions](sweeps.md#the-search) to draw from
    num_samples: How many trials to draw. `-1` draws until `time_budget` ends
    searcher: What chooses the values
    scheduler: What ends poor trials early
    max_concurrent_trials: The most trials at once
    resources_per_trial: For trials without `num_workers`. Unset, one CPU, and one GPU with `use_gpu`
    stop: 'Limits that end a trial, such as `{"training_iteration": 10}`'
    time_budget: Ends the sweep. It counts the time that trials ran, over all attempts
    fail_fast: End the attempt at the first errored trial
    errored_trials: On a retry, `"resume"` them, `"restart"` them from zero, or `"ignore"` them
    resume_unfinished: If False, a retry counts interrupted trials as errored
    callbacks: Tune's [callbacks and loggers](sweeps.md#callbacks-and-loggers)

sensors:
  Both sensors:
    external_task_id: The training task
    external_dag_id: Its DAG, if another
    external_run_id: Its DAG run, if another
    external_map_index: Its map index
    run_uri: Names the run in place of those four
    storage: The training task's storage
    aws_conn_id: The connection for S3
    deferrable: Unset, `[operators] default_deferrable` applies
    poke_interval: The time between checks
    multiple_outputs: As for the operators

  Only XTrainCheckpointSensor:
    min_step: The least step
    metric: Ranks the checkpoints
    metric_mode: As for the operators
    threshold: The worst acceptable value of `metric`

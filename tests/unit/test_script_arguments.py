"""What the operator accepts and ships for a script."""

import json

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from airflow.sdk import DAG

from airflow_provider_xtrain import XTrainOperator, XTuneOperator, cli
from airflow_provider_xtrain.launch.script_folder import locate_script
from airflow_provider_xtrain.run.errors import InputError
from tests.unit.test_operator import Instance, defer, rendered


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"script": None}, "Give either entrypoint"),
        ({"entrypoint": "a:b"}, "Give either entrypoint"),
        ({"script": "torchrun --nproc-per-node 2 train.py"}, "num_workers replaces the launcher"),
        ({"script": "train.py --lr 1"}, "Its options go in `args`"),
        ({"script": "train.sh"}, "must be a Python file"),
        ({"script": "train:main"}, "A function is named by `entrypoint`"),
        ({"args": "--lr 0.3"}, r"must be a list, such as \['--lr', '0.3'\]"),
        ({"args": ["--lr", None]}, r"args\[1\] must be text or a number"),
        ({"args": ["x" * 200_000]}, "exceeds 100,000 characters"),
        ({"args": ["--resume", "{checkpoint}"]}, "belongs in resume_args"),
        ({"config": {"lr": 1}}, "takes `args`, and no `config`"),
        ({"checkpoint_glob": "/data/*"}, "would commit /data"),
        ({"checkpoint_glob": "s3://ml/out/*"}, "A relative path starts at the working folder"),
        ({"inputs": ["s3://ml/data"]}, "must be a dict such as"),
        ({"inputs": {"/data": "s3://ml/data"}}, "must be a relative path"),
        ({"inputs": {"data": "s3://ml/a", "data/b": "s3://ml/b"}}, "'data/b' inside 'data'"),
        ({"metric_patterns": {"loss": r"loss \S+"}}, "must have one group"),
        ({"metric_patterns": {"loss": r"loss (\S+"}}, "is not a regular expression"),
        ({"num_workers": 2, "resources_per_worker": {"GPU": 0.5}}, "needs exactly one"),
        ({"num_workers": 2, "resources_per_worker": {"GPU": 2}}, "needs exactly one"),
        ({"checkpoint_glob": "out/**/*.pt"}, "cannot have `\\*\\*`"),
        ({"checkpoint_marker": "DONE"}, "Set that too"),
        ({"script": None, "entrypoint": "a:b", "checkpoint_glob": "out/*"}, "applies only with script"),
    ],
)
def test_a_mistake_fails_when_the_dag_is_parsed(given, message):
    with pytest.raises(InputError, match=message):
        XTrainOperator(task_id="train", **{"script": "train.py", **given})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"args": ["--lr", 1]}, r"search_space has 'lr', which args do not use"),
        ({"scheduler": {"name": "pbt", "hyperparam_mutations": {"lr": [1, 2]}}}, "Use 'asha'"),
        ({"checkpoint_glob": "/scratch/out/*"}, "Trials would share"),
    ],
)
def test_a_sweep_of_a_script_is_refused_if_its_trials_would_not_be_apart(given, message):
    sweep = {"script": "train.py", "args": ["--lr", "{lr}"], "search_space": {"lr": {"grid": [1]}}, "metric": "loss"}

    with pytest.raises(InputError, match=message):
        XTuneOperator(task_id="tune", **sweep | given)


def test_args_are_rendered_to_text_and_the_placeholder_stays():
    with DAG("dag"):
        task = XTrainOperator(
            task_id="train",
            script="train.py",
            args=["--lr", "{{ params.lr }}", "{{ params.code }}", "a.json", 3],
            resume_args=["--resume={checkpoint}"],
        )
    clean = rendered(task)._arguments()

    assert (clean["args"], clean["resume_args"]) == (["--lr", "0.001", "007", "a.json", "3"], ["--resume={checkpoint}"])


@pytest.mark.parametrize("name", ["args", "args.lr", "--lr"])
def test_changed_args_follow_on_change(ray, tmp_path, name):
    script = tmp_path / "code/train.py"
    script.parent.mkdir()
    script.touch()
    given = {"task_id": "train", "script": script, "storage": tmp_path / "runs"}
    defer(XTrainOperator(**given, args=["--lr", 1]), Instance(max_tries=2))

    with pytest.raises(AirflowFailException, match=r"may_change=\['args.lr'\]"):
        XTrainOperator(**given, args=["--lr", 2]).execute({"ti": Instance(try_number=2, max_tries=2)})
    with pytest.raises(AirflowFailException, match=r"args\.seed was"):
        XTrainOperator(**given, args=["--lr=2", "--seed=1"], may_change=["--lr"]).execute(
            {"ti": Instance(try_number=2)}
        )
    defer(XTrainOperator(**given, args=["--lr", 2], may_change=[name]), Instance(try_number=3, max_tries=2))
    assert (len(ray.jobs), len(ray.live())) == (2, 1)


def test_which_folder_is_shipped(tmp_path):
    tools = tmp_path / "repo/tools"
    tools.mkdir(parents=True)
    (tools / "train.py").touch()

    assert locate_script("repo/tools/train.py", None, tmp_path) == ("train.py", tools)
    assert locate_script("tools/train.py", tools.parent, tmp_path) == ("tools/train.py", tools.parent)
    assert locate_script("-m repo.tools.train", None, tmp_path) == ("-m repo.tools.train", tmp_path)
    assert locate_script("-m installed.train", None, tmp_path) == ("-m installed.train", None)
    assert locate_script("/opt/in-the-image/train.py", None, tmp_path) == ("/opt/in-the-image/train.py", None)
    with pytest.raises(InputError, match=r"Did you mean 'train\.py'"):
        locate_script("trian.py", tools, tmp_path)


def test_the_command_hands_all_after_two_dashes_to_the_script(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()

    assert cli.main(["run", "train.py", "--dry-run", "--", "--lr", "3e-4", "--name", "x", "--"]) == 0
    understood = json.loads(capsys.readouterr().out)
    assert (understood["name"], understood["args"]) == ("train", ["--lr", "3e-4", "--name", "x", "--"])

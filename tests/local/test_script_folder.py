"""What a script finds in its working folder, and what is kept of it. These scripts import no torch."""

import os

import pytest

from airflow_provider_xtrain.results import read_metrics
from airflow_provider_xtrain.run.errors import DamagedCheckpointError, FencedError
from airflow_provider_xtrain.runtime.common.script_folders import ScriptFolder
from tests.support.runs import new_run
from tests.support.scripts import ONE_NODE, texts_in

SAVES = """
import os, pathlib, sys
def save(path, text="whole"):
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path("draft").write_text(text)
    os.rename("draft", path)
"""


def test_a_shipped_file_that_the_pattern_matches_stays_and_is_not_committed(task):
    (task.code / "pretrained.pt").write_text("shipped")

    assert task.source(SAVES + "save('model.pt', open('pretrained.pt').read())", checkpoint_glob="*.pt") is None
    assert task.newest() == {"model.pt": "shipped"}


def test_an_excluded_path_is_neither_committed_nor_kept(task):
    assert task.source(SAVES + "save('cache/big.bin'); save('model.pt')", exclude=["cache"]) is None
    assert task.newest() == texts_in(task.artifacts()) == {"model.pt": "whole"}


def test_artifacts_have_the_files_of_all_attempts_and_links_as_links(task):
    outside = task.folder / "outside"
    outside.write_text("not the script's")
    first = (
        SAVES + f"save('early.bin'); os.symlink({str(outside)!r}, 'link'); save('step-1'); save('step-2'); os._exit(1)"
    )
    assert task.source(first, checkpoint_glob="step-*")
    task.lose_the_nodes()

    assert task.source(SAVES + "save('final.bin')", checkpoint_glob="step-*") is None
    outside.unlink()
    folder = task.artifacts()
    assert texts_in(folder) == {"early.bin": "whole", "final.bin": "whole"}
    assert not (folder / "link").exists()


def test_a_sharded_model_that_the_pattern_matches_is_whole_in_the_artifacts(task):
    shards = {f"model-0000{number}-of-00003.bin": "whole" for number in (1, 2, 3)}

    assert task.source(SAVES + f"for name in 'step-1/a', *{list(shards)}: save(name)", checkpoint_glob="*") is None
    assert texts_in(task.artifacts()) == shards


def test_damaged_artifacts_are_refused(task):
    task.source(SAVES + "save('model.pt')")
    task.run.store.write(f"{task.result['artifacts']}/model.pt", b"wrong")

    with pytest.raises(DamagedCheckpointError, match=r"model\.pt"):
        task.artifacts()


def test_a_file_is_stored_once_and_goes_with_the_last_checkpoint_that_has_it(task):
    def attempt(text):
        task.source(SAVES + text + "; os._exit(1)", checkpoint_glob="step-*", keep_checkpoints=1)
        return [name.rpartition("-")[2] for name in task.run.store.files() if name.endswith(".bin")]

    assert attempt("save('data.bin'); save('step-1')") == ["data.bin"]
    assert attempt("save('step-2')") == ["data.bin"]
    task.lose_the_nodes()
    assert attempt("os.remove('data.bin'); save('step-3')") == []
    assert [checkpoint.step for checkpoint in task.kept] == [3]


def test_the_folder_of_an_absolute_pattern_survives(task, capfd):
    out = task.folder / "scratch/out"
    arguments = {"checkpoint_glob": f"{out}/step-*", "resume_args": ["{checkpoint}"]}
    source = f"import os; os.makedirs('{out}', exist_ok=True); os.chdir('{out}')" + SAVES
    task.source(source + "save('step-1'); open('step-2', 'w'); os._exit(1)", **arguments)
    (out / "step-1").unlink()

    assert task.source(source + "print(open(sys.argv[1]).read(), sorted(os.listdir())[1:])", **arguments) is None
    assert "whole ['step-1']" in capfd.readouterr().out


def test_a_replaced_attempt_cannot_take_the_folder_back(tmp_path):
    ScriptFolder(tmp_path / "run/work", 2, "later").close(keep=True)

    with pytest.raises(FencedError):
        ScriptFolder(tmp_path / "run/work", 1, "earlier")


READS_ITS_INPUTS = "print('read', open('data/rows/a').read(), open('words').read()); open('model.pt', 'w')"


def test_a_node_fetches_inputs_once_and_again_only_if_they_change(task, capfd):
    rows = task.folder / "source/rows"
    rows.mkdir(parents=True)
    (rows / "a").write_text("first")
    words = task.folder / "words.txt"
    words.write_text("words")

    def attempt():
        task.run = new_run(task.folder / os.urandom(4).hex())
        inputs = {"data": str(rows.parent), "words": str(words)}
        assert task.source(READS_ITS_INPUTS, ONE_NODE, inputs=inputs) is None
        output = capfd.readouterr().out
        return output.count("Fetching the input"), output

    assert attempt()[0] == 2
    assert attempt()[0] == 0
    (rows / "a").write_text("second")
    fetches, output = attempt()
    assert fetches == 1
    assert "read second words" in output
    assert list(task.listing().items) == ["model.pt"]


def test_an_upstream_result_is_an_input(task, capfd):
    task.source(SAVES + "save('out/model.pt', 'upstream')")
    inputs = {"base": task.run.uri_of(task.result["artifacts"])}
    task.run = new_run(task.folder / "next")

    assert task.source("print(open('base/out/model.pt').read())", inputs=inputs) is None
    assert "upstream" in capfd.readouterr().out


def test_a_missing_input_is_named(task):
    failure = task.source("", inputs={"data": str(task.folder / "absent")})

    assert failure.permanent
    assert "inputs['data'] names" in failure.message


def test_a_warm_start_gets_its_own_arguments_and_a_folder_of_its_own(task, capfd):
    arguments = {"checkpoint_glob": "out/step-*", "resume_args": ["--resume"], "warm_start_args": ["{checkpoint}"]}
    task.source(SAVES + "save('out/step-5', 'last night')", **arguments)
    arguments["resume_from_checkpoint"] = task.run.uri_of(task.kept[-1].path)
    task.run = new_run(task.folder / "next")

    source = SAVES + "print(open(sys.argv[1]).read(), len(sys.argv), os.path.exists('out')); save('out/step-1')"
    assert task.source(source, **arguments) is None
    assert "last night 2 False" in capfd.readouterr().out
    assert "resume_from_checkpoint/step-5" not in task.listing().items


@pytest.mark.parametrize("from_previous", [True, False])
def test_a_warm_start_that_would_train_nothing_fails_and_names_the_fix(task, from_previous):
    arguments = {"checkpoint_glob": "step-*", "resume_args": ["{checkpoint}"]}
    task.source(SAVES + "save('step-5')", **arguments)
    arguments["resume_from_checkpoint"] = task.run.uri_of(task.kept[-1].path)
    task.run = new_run(task.folder / "next")

    failure = task.source("import sys; open(sys.argv[1]).read()", from_previous=from_previous, **arguments)

    assert failure.permanent
    assert "Set warm_start_args" in failure.message


def test_printed_lines_are_read_as_they_are_really_printed(task):
    source = r"""
import sys
print("step 10: train loss 1.5, val loss 2.5e-1, lr 3")
print("\x1b[32mstep 20: val loss\x1b[0m 0.125", end="\r", file=sys.stderr)
print("step 30: val loss n/a")
"""
    assert task.source(source, metric_patterns={"val_loss": r"step (?P<step>\d+).*val loss (\S+)"}) is None
    assert [(row["step"], row["val_loss"]) for row in read_metrics(task.run.uri)] == [(10, 0.25), (20, 0.125)]


def test_a_metric_with_no_source_fails_at_the_first_save(task):
    for other in task.code.glob("*.py"):
        other.unlink()

    failure = task.source(
        SAVES + "save('step-1'); import time; time.sleep(60)", checkpoint_glob="step-*", metric="loss"
    )

    assert failure.permanent
    assert "metric_patterns" in failure.message
    assert task.newest() == {"step-1": "whole"}

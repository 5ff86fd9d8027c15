import json
import subprocess

import pytest

from tests.support.docs import ROOT


@pytest.mark.parametrize(
    ("loader", "has_state"),
    [
        ("torchdata", True),
        ("torchdata-workers", True),
        ("hugging-face", True),
        ("hugging-face-in-a-loader", True),
        ("hugging-face-in-workers", False),
    ],
)
def test_a_librarys_stream_resumes_from_any_step_with_the_same_batches(loader, has_state):
    command = [ROOT / ".venv-frameworks/bin/python", "-m", "tests.frameworks.stream_check", loader]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    for per_epoch, histories in json.loads(done.stdout).items():
        assert len(histories["None"]) == (12 if per_epoch == "None" else 6)
        assert [step for step, seen in histories.items() if seen != histories["None"]] == [], per_epoch
    assert ("goes on from its own state" in done.stderr, "reads and drops" in done.stderr) == (has_state, not has_state)
    assert "NOT exact" not in done.stderr

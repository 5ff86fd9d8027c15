"""What a million points cost the API server: `python -m tests.browser.measure`."""

import json
import math
import tempfile
import time

from airflow_provider_xtrain.run.arguments.location import task_uri
from airflow_provider_xtrain.run.arguments.spec import Spec
from airflow_provider_xtrain.ui.locate import Identity, Task
from airflow_provider_xtrain.ui.viewer import Viewer
from tests.browser.stories import Story

ROWS, METRICS = 250_000, 4


def main():
    with tempfile.TemporaryDirectory() as storage:
        identity = Identity("dag", "run", "task")
        story = Story(task_uri(storage, **vars(identity)), Spec("train:main"))
        story.claim()
        for step in range(1, ROWS + 1):
            story.report(step, {f"metric_{number}": math.sin(step + number) for number in range(METRICS)})
            if step % 2500 == 0:
                story.flush()
        viewer, task = Viewer(), Task(identity, "running", {"run_uri": story.run.uri})
        for name in ("First reading", "Refresh"):
            began = time.process_time()
            while (answer := viewer.view(task))["loading"]:
                pass
            size = len(json.dumps(answer, separators=(",", ":")))
            print(f"{name}: {time.process_time() - began:.3f} s of CPU, {size:,} bytes of JSON")


if __name__ == "__main__":
    main()

"""Arguments with which a task runs tests/training/hanging.py."""

import json


def hanging(task, way_in, floor=8, **config):
    """`floor` takes the place of the ten minutes after which silence is a hang."""
    task.arguments |= {"entrypoint": None, "num_workers": 2, "runtime_env": {"env_vars": {"XTRAIN_HANG_FLOOR": floor}}}
    if way_in == "entrypoint":
        task.arguments |= {"entrypoint": "hanging:train", "config": config}
    else:
        task.arguments |= {way_in: "hanging.py", "args": [json.dumps({"trace": str(task.trace.folder), **config})]}
    return task

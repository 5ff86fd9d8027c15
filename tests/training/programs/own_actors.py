"""A program that calls no fit(), as a framework for reinforcement learning that runs its own actors."""

import os
import sys
import time
from pathlib import Path

import ray
from steps import note


@ray.remote(num_cpus=1)
class Learner:
    def learn(self, trace):
        note(trace, "learning", secret=os.environ.get("TOKEN"))
        time.sleep(600)


Path("policy.txt").write_text("so far")
ray.get(Learner.remote().learn.remote(sys.argv[1]))

"""Like a module that builds CUDA kernels as it is imported."""

import ray.train

if not ray.get_gpu_ids():
    raise RuntimeError("No CUDA GPUs are available")


def train(config):
    ray.train.report({"loss": 1})

"""Sensors that wait for a run, or for one of its checkpoints, in poke, reschedule and deferrable mode."""

from .sensors import XTrainCheckpointSensor, XTrainRunSensor

__all__ = ["XTrainCheckpointSensor", "XTrainRunSensor"]

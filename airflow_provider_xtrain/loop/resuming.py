"""A checkpoint that `Loop` resumes from, until the user's code is back at the point where it was saved."""

from typing import Any

from ..checkpoint.reader import CheckpointReader
from . import randomness
from .objects import Objects
from .position import TrainingPosition
from .ranks import Ranks
from .rates import Rates, base_rates, rescale


class Resuming:
    def __init__(self, reader: CheckpointReader, objects: Objects, ranks: Ranks) -> None:
        """Loads the objects."""
        self._reader, self._objects, self._ranks = reader, objects, ranks
        self.position = TrainingPosition.read(reader)
        self._saved_workers, self._new_rates = self.position.workers, base_rates(objects.optimizers)
        objects.resume(reader, self._saved_workers)
        self._own = objects.rank_state(reader, self._saved_workers)
        self._old_rates = self._rates_as_saved()
        self._apply_rates()
        self.position.workers, self.position.rates = ranks.size, self._new_rates

    def end(self, reload: bool) -> Any:
        """Restore the RNGs, and return the stream's state. `reload` undoes what the code did on its way here."""
        if reload:
            self._objects.resume(self._reader, self._saved_workers)
            self._apply_rates()
        if "random" in self._own:
            randomness.restore(self._own["random"], self._objects.device)
        else:
            seed = randomness.derive_seed(self.position.seed, self.position.step, self._ranks.rank)
            randomness.reseed(seed, self._objects.device)
        return self._own.get("stream")

    def _rates_as_saved(self) -> Rates:
        """Of the optimizers whose rates the code has changed since."""
        changed = {}
        for name, loaded in base_rates(self._objects.optimizers).items():
            new, groups = self._new_rates[name], self._objects.optimizers[name].param_groups
            if (old := self.position.rates.get(name, loaded)) == new:
                continue
            if name in self.position.rates or all("initial_lr" in group for group in groups):
                changed[name] = old
                self._ranks.say(
                    f"The learning rate of {name!r} was {old}, and is now {new}. A schedule keeps its place."
                )
            else:
                self._ranks.say(
                    f"WARNING: the learning rate of {name!r} goes on as saved, {old}, and not as the code set it, "
                    f"{new}: this checkpoint does not say what the code had set. Change it inside loop.batches()."
                )
        return changed

    def _apply_rates(self) -> None:
        for name, old in self._old_rates.items():
            rescale(self._objects.optimizers[name], self._objects.all.values(), old, self._new_rates[name])

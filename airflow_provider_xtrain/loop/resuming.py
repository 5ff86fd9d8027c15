"""A checkpoint that `Loop` resumes from, until the user's code is back at the point where it was saved."""

from typing import Any

from ..checkpoint.reader import CheckpointReader
from . import randomness
from .objects import Objects
from .position import TrainingPosition
from .ranks import Ranks
from .rates import PEAKS, Rates, rescale, set_peak_rates


class Resuming:
    def __init__(self, reader: CheckpointReader, objects: Objects, ranks: Ranks) -> None:
        """Loads the objects."""
        self._reader, self._objects, self._ranks = reader, objects, ranks
        self.position = TrainingPosition.read(reader)
        self._saved_workers, self._new_rates = self.position.workers, objects.learning_rates()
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
        """Those that the code has changed since."""
        changed = {}
        for key, loaded in self._objects.learning_rates().items():
            name, new, old = key.removesuffix(PEAKS), self._new_rates[key], self.position.rates.get(key, loaded)
            if old == new or len(old) != len(new):
                continue
            if key in self.position.rates or all(
                "initial_lr" in one for one in self._objects.optimizers[name].param_groups
            ):
                changed[key], what = old, "learning rate" if key == name else "range of the learning rate"
                self._ranks.say(f"The {what} of {name!r} was {old}, and is now {new}. A schedule keeps its place.")
            else:
                self._ranks.say(
                    f"WARNING: the learning rate of {name!r} goes on as saved, {old}, and not as the code set it, "
                    f"{new}: this checkpoint does not say what the code had set. Change it inside loop.batches()."
                )
        return changed

    def _apply_rates(self) -> None:
        for key, old in self._old_rates.items():
            optimizer, objects = self._objects.optimizers[key.removesuffix(PEAKS)], self._objects.all.values()
            if key.endswith(PEAKS):
                set_peak_rates(optimizer, objects, self._new_rates[key])
            else:
                rescale(optimizer, objects, old, self._new_rates[key])


def start_warm(reader: CheckpointReader, objects: Objects, names: list[str], ranks: Ranks) -> None:
    """Load only these objects, from another run's checkpoint."""

    def rates() -> Rates:
        return {
            name: [float(one.get("lr") or 0) for one in each.param_groups] for name, each in objects.optimizers.items()
        }

    as_set = rates()
    objects.start_warm(reader, names)
    for name, loaded in rates().items():
        if loaded != as_set[name]:
            ranks.say(
                f"WARNING: the warm start restored the learning rate of {name!r} to {loaded}, and the code had set "
                f"{as_set[name]}. To keep the code's, leave {name!r} out of warm_start."
            )

"""Resumes and warm starts: loads a checkpoint, and then applies the rates and settings that the code has changed."""

from typing import Any

from ..checkpoint.reader import CheckpointReader
from . import randomness
from .loading import ObjectLoader
from .objects import Objects
from .position import TrainingPosition
from .ranks import Ranks
from .rates import PEAKS, Rates, follows_formula, rates_of, replace_rates, set_rates_from_formula
from .settings import Settings, apply_settings, as_text, reset_group, settings_of


class Resuming:
    """A resume, from the load of the objects until the user's code is back at the point where they were saved."""

    def __init__(self, reader: CheckpointReader, objects: Objects, ranks: Ranks) -> None:
        self._loader = ObjectLoader(reader, objects, ranks)
        self._objects = objects
        self._ranks = ranks
        self.position = TrainingPosition.read(reader)
        self._saved_workers = self.position.workers
        self._new_rates = rates_of(objects)
        settings = settings_of(objects)

        self._rank_state = self._loader.resume(self._saved_workers)
        self._old_rates = self._replaced_rates()
        self._new_settings = self._changed_settings(settings)
        _apply_changes(objects, self._old_rates, self._new_rates, self._new_settings)

        self.position.settings = as_text(settings)
        self.position.workers = ranks.size
        self.position.rates = self._new_rates

    def end(self, reload: bool) -> Any:
        """Restore the RNGs, and return the stream's state. `reload` undoes what the code did on its way here."""
        if reload:
            self._loader.resume(self._saved_workers)
            _apply_changes(self._objects, self._old_rates, self._new_rates, self._new_settings)
        if self._ranks.rank < self._saved_workers:
            randomness.restore(self._rank_state["random"], self._objects.device)
        else:  # a new rank must not draw the same numbers as the one whose file it has read
            seed = randomness.derive_seed(self.position.seed, self.position.step, self._ranks.rank)
            randomness.reseed(seed, self._objects.device)
        return self._rank_state.get("stream")

    def _replaced_rates(self) -> Rates:
        """The rates that the code had set at the save, where it sets other ones now."""
        replaced = {}
        for key, loaded in rates_of(self._objects).items():
            name = key.removesuffix(PEAKS)
            old = self.position.rates.get(key, loaded)
            new = self._new_rates[key]
            # Older releases did not record the code's rates, but a scheduler keeps them as `initial_lr`.
            has_initial_rates = all("initial_lr" in group for group in self._objects.optimizers[name].param_groups)
            is_recorded = key in self.position.rates or has_initial_rates
            what = "range of the learning rate" if key.endswith(PEAKS) else "learning rate"
            if len(old) == len(new) and self._accept_change(f"{what} of {name!r}", old, new, is_recorded):
                replaced[key] = old
        return replaced

    def _changed_settings(self, settings: Settings) -> Settings:
        """The settings that the code has changed since the save. What only the training changed stays as saved."""
        recorded = self.position.settings
        before = recorded or as_text(settings_of(self._objects, with_schedulers=False))
        changed = {}
        for name, new in as_text(settings).items():
            if self._accept_change(f"setting {name}", before.get(name, new), new, is_recorded=bool(recorded)):
                changed[name] = settings[name]
        return changed

    def _accept_change(self, what: str, old: object, new: object, is_recorded: bool) -> bool:
        """Log a difference, and return whether `new` applies. It does if the code is known to have set `old`."""
        if old == new:
            return False
        if is_recorded:
            self._ranks.say(f"The {what} was {old}, and is now {new}.")
        else:
            self._ranks.say(
                f"WARNING: the {what} goes on as saved, {old}, and not as the code set it, {new}: this "
                "checkpoint does not say what the code had set. Change it inside loop.batches()."
            )
        return is_recorded


def start_warm(reader: CheckpointReader, objects: Objects, ranks: Ranks) -> None:
    """Load the objects from another run's checkpoint. Optimizers keep the settings that the code gave them."""
    rates = rates_of(objects)
    settings = settings_of(objects, with_schedulers=False)
    groups = {name: list(map(dict, optimizer.param_groups)) for name, optimizer in objects.optimizers.items()}
    ObjectLoader(reader, objects, ranks).start_warm()
    for name, optimizer in objects.optimizers.items():
        if not objects.schedulers_of(optimizer):  # no scheduler of it was loaded, so its schedule starts anew
            for group, as_set in zip(optimizer.param_groups, groups[name], strict=True):
                reset_group(group, as_set)
    _apply_changes(objects, rates_of(objects), rates, settings)


def _apply_changes(objects: Objects, old_rates: Rates, new_rates: Rates, settings: Settings) -> None:
    """Replace the loaded rates that are in `old_rates`, and the loaded values of `settings`."""
    if not old_rates and not settings:
        return
    schedulers: list[Any] = []
    for optimizer in objects.optimizers.values():
        schedulers += filter(follows_formula, objects.schedulers_of(optimizer))
    replace_rates(objects, old_rates, new_rates)
    apply_settings(objects, settings)
    for scheduler in schedulers:
        set_rates_from_formula(scheduler)

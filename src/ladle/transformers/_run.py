"""Counts the steps of one call of `Trainer.train`, and saves and loads the loader's state."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ladle._errors import StateError
from ladle._files import replacing
from ladle.batch import Batch
from ladle.training.accumulation_groups import AccumulationGroups
from ladle.training.looks import batches_of_a_copy

STATE, LEDGER = "ladle_state.json", "ladle_ledger.npz"


class Pace(NamedTuple):
    """Maps steps to the learning rate's schedule: `step` is at `place`, and a step adds `rate`."""

    step: int = 0
    place: float = 0
    rate: float = 1

    def at(self, step: int) -> float:
        return self.place + (step - self.step) * self.rate


class Run:
    """One call of `train` on a loader. The Trainer takes this object for its data loader.

    Attributes:

    - `planned`: the number of optimiser steps that the learning rate's schedule was made for.
    - `pace`: stretches that schedule when a new batch size changes the number of steps.
    """

    def __init__(
        self, groups: AccumulationGroups, args: Any, inputs: Callable[[Batch], Any]
    ) -> None:
        self.groups, self.loader, self._args, self._inputs = groups, groups.loader, args, inputs
        self.planned, self.pace = 0, Pace()
        self._counted: Any = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Any:
        """Yield a copy's batches, for user code. The Trainer takes its own from `groups`."""
        return (self._inputs(batch).arguments for batch in batches_of_a_copy(self.loader))

    @property
    def _goal(self) -> list[float]:
        args = self._args
        return [args.num_train_epochs, args.max_steps, args.gradient_accumulation_steps]

    def paced(self, schedule: Callable[[float], float]) -> Callable[[int], float]:
        return lambda step: schedule(self.pace.at(step))

    def recount(self, state: Any) -> None:
        """Keep `max_steps`, and with it the end of the schedule, at the end of the last epoch."""
        if self._args.max_steps > 0 or self._counted == self.groups.steering():
            return
        self._counted, step = self.groups.steering(), state.global_step
        state.max_steps = step + self.steps_left()
        if state.max_steps > step and not math.isclose(self.pace.at(state.max_steps), self.planned):
            place = self.pace.at(step)
            self.pace = Pace(step, place, (self.planned - place) / (state.max_steps - step))

    def steps_left(self) -> int:
        """Count the optimiser steps up to `num_train_epochs`, which need not be whole."""
        epochs, size = self._args.num_train_epochs, self._args.gradient_accumulation_steps
        plan, steps = self.groups.view.next_plan(), 0
        while plan.epoch < epochs:
            share, start, place = min(1, epochs - plan.epoch), plan.start.step, plan.place.step
            plan.finish_epoch()
            taken = -(-(place - start) // size)
            whole = taken + max(1, -(-(plan.place.step - place) // size))
            steps += max(0, math.ceil(round(share * whole, 9)) - taken)
        return steps

    def epochs_done(self) -> float:
        """Return the epochs done, with the present one as the fraction of its batches taken."""
        plan, left = self.groups.view.plan, self.groups.left()
        taken = plan.place.step - plan.start.step
        return float(plan.epoch + taken / (taken + left))

    def save(self, folder: Path, *, writes: bool) -> None:
        state = self.groups.state_dict(with_ledger=False)
        if not writes:
            return
        folder.mkdir(parents=True, exist_ok=True)
        if self.groups.ledger is not None:
            self.groups.ledger.save(folder / LEDGER)
        state["schedule"] = {"goal": self._goal, "planned": self.planned, "pace": self.pace}
        try:
            text = json.dumps(state, indent=1)
        except TypeError as error:
            raise StateError(
                f"The stream's state cannot go into {STATE}: {error}. Have its state_dict return "
                "plain JSON values."
            ) from error
        with replacing(folder / STATE) as file:
            file.write(text.encode())

    def load(self, folder: Path) -> None:
        path = folder / STATE
        try:
            state = json.loads(path.read_text())
            ledger = folder / LEDGER
            if self.groups.ledger is not None and ledger.exists():
                state["ledger"] = ledger.read_bytes()
            self.groups.load_state_dict(state)
            # With other epochs, steps or accumulation, make a new schedule, as Transformers does.
            if (schedule := state["schedule"])["goal"] == self._goal:
                self.planned, self.pace = int(schedule["planned"]), Pace(*schedule["pace"])
        except FileNotFoundError:
            raise StateError(
                f"{folder} has no {STATE}, so the loader's place is unknown. To go on from the "
                "start of the checkpoint's epoch, set ignore_data_skip=True."
            ) from None
        except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
            raise StateError(
                f"{path} is damaged: {error!r}. Load an earlier checkpoint."
            ) from error

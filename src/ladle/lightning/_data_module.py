"""Loaders as a `LightningDataModule`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from ladle._checks import instance
from ladle.lightning._feeds import EvaluationFeed, FeedOwner, TrainingFeed
from ladle.lightning._hooks import attach
from ladle.loader import Loader
from ladle.steering.ledger.ledger import Ledger
from ladle.training.accumulation_groups import AccumulationGroups

Loaders = Loader | Sequence[Loader] | None


class DataModule(LightningDataModule, FeedOwner):  # type: ignore[misc]
    """A `LightningDataModule` that feeds a `Trainer` from loaders, and checkpoints their state.

    ```py
    trainer.fit(model, ladle.lightning.DataModule(train, validation))
    ```

    Each step gets a `Batch` on the module's device. The loaders shard themselves over the
    strategy's data-parallel ranks. The arguments are also attributes, which a subclass may set in
    `setup`.

    - `train`: the training loader. Any hook may change its batch size.
    - `validation`, `test`, `predict`: a loader or a list of loaders. Each run reads a loader's
      epoch 0 from its start.
    - `ledger`: a `Ledger`, which is saved in checkpoints. It records the `losses`, `predictions`
      and `correct` that `training_step` returns in a dict with its `loss`.

    Attributes:

    - `train`, `validation`, `test`, `predict`, `ledger`: the arguments.
    """

    def __init__(
        self,
        train: Loader | None = None,
        validation: Loaders = None,
        test: Loaders = None,
        predict: Loaders = None,
        *,
        ledger: Ledger | None = None,
    ) -> None:
        super().__init__()
        self.train, self.validation, self.test, self.predict = train, validation, test, predict
        self.ledger = ledger
        self._groups: AccumulationGroups | None = None
        if train is not None:
            self._training()
        for name in ("validation", "test", "predict"):
            self._loaders(name)

    @property
    def trainer(self) -> Any:
        """The `Trainer` that uses this data module. Setting it adds Ladle's callback to it."""
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        self._trainer = trainer
        if trainer is not None:
            # First, so that progress bars and checkpoints see what it has done.
            attach(trainer, 0)

    def train_dataloader(self) -> Any:
        """Return the training batches. Iterating over them yourself does not move the loader."""
        return TrainingFeed(self._training(), self.trainer, attach)

    @property
    def val_dataloader(self) -> Callable[[], Any]:
        """The method that returns the batches of the validation loaders."""
        # Lightning decides whether to validate by whether this method is its own.
        if self.validation is None and type(self).setup is LightningDataModule.setup:
            absent: Callable[[], Any] = super().val_dataloader
            return absent
        return self._val_dataloader

    def test_dataloader(self) -> Any:
        """Return the batches of the test loaders."""
        return self._feeds("test") or _missing("test")

    def predict_dataloader(self) -> Any:
        """Return the batches of the prediction loaders."""
        return self._feeds("predict") or _missing("predict")

    def state_dict(self) -> dict[str, Any]:
        """Return the training loader's state at the last optimiser step, and any ledger."""
        if self.train is None:
            return {}
        state = self._training().state_dict()
        if "ledger" in state:
            state["ledger"] = torch.from_numpy(np.frombuffer(state["ledger"], np.uint8).copy())
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the training loader and the ledger, unless the trainer is only evaluating."""
        # Testing an earlier checkpoint must not turn back the loader and the ledger.
        if self.trainer is not None and self.trainer.state.fn not in (None, "fit"):
            return
        if "ledger" in state_dict:
            state_dict = state_dict | {"ledger": state_dict["ledger"].cpu().numpy().tobytes()}
        self._training().load_state_dict(state_dict)

    def _val_dataloader(self) -> Any:
        return self._feeds("validation")

    def _training(self) -> AccumulationGroups:
        if self.train is None:
            _missing("train")
        groups = self._groups
        if groups is None or groups.loader is not self.train or groups.ledger is not self.ledger:
            groups = self._groups = AccumulationGroups(
                instance("train", self.train, Loader), self.ledger
            )
        return groups

    def _loaders(self, name: str) -> list[Loader]:
        given = getattr(self, name)
        loaders = [] if given is None else given if isinstance(given, (list, tuple)) else [given]
        if any(loader is self.train for loader in loaders):
            raise ValueError(
                f"{name} holds the training loader, which would lose its place. Pass train.copy()."
            )
        return [instance(name, loader, Loader) for loader in loaders]

    def _all_loaders(self) -> list[Loader]:
        given = self.train, self.validation, self.test, self.predict
        lists = (each if isinstance(each, (list, tuple)) else [each] for each in given)
        return [loader for each in lists for loader in each if isinstance(loader, Loader)]

    def _feeds(self, name: str) -> Any:
        loaders = enumerate(self._loaders(name))
        feeds = [EvaluationFeed(loader, self.trainer, index) for index, loader in loaders]
        return feeds[0] if len(feeds) == 1 else feeds


def _missing(name: str) -> NoReturn:
    raise ValueError(f"This DataModule has no {name} loader. Pass {name}=ladle.Loader(...).")

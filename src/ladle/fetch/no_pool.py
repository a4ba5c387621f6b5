"""A pool without workers: a job runs on the training thread, when its result is asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ladle.fetch.board import Board, Job
from ladle.fetch.desk import Desk
from ladle.fetch.pipeline import Pipeline
from ladle.fetch.pool import Pool, Worker
from ladle.fetch.recipe import Recipe
from ladle.fetch.tasks import Outcome, perform


class NoPool(Pool[Worker]):
    def __init__(self, board: Board, recipe: Recipe) -> None:
        super().__init__(board, None)
        self._pipeline = Pipeline(recipe, 0, Desk())

    def result(self, job: Job) -> Outcome:
        while job.outcome is None:
            self.board.need(job)
            taken = self.board.take()
            assert taken is not None
            self.board.finish(taken[0], perform(taken[1], self._pipeline))
        return job.outcome

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
        return None

    def close(self) -> None:
        self._pipeline.close()

    def _abandon(self, worker: Worker, fate: str) -> None:
        raise NotImplementedError

"""`Actors`, the setting that makes a loader use Ray actors as its workers."""

from typing import Any

import ray

from ladle._errors import WorkerError
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.workers.job_queue import JobQueue
from ladle.fetch.workers.kinds import Workers
from ladle.fetch.workers.pool import Pool
from ladle.ray._actor_main import Remote
from ladle.ray._pool import ActorPool

# Ray's other options would let an actor outlive its loader, or be restarted behind its back.
_OPTIONS = (
    "num_cpus",
    "num_gpus",
    "memory",
    "resources",
    "accelerator_type",
    "label_selector",
    "fallback_strategy",
    "scheduling_strategy",
    "runtime_env",
)
# Without a fixed hash seed, the order of a set would depend on the actor.
_ENVIRONMENT = {"PYTHONHASHSEED": "0"}


class Actors(Workers):
    """Workers that are Ray actors, and so can run on any machine of a Ray cluster.

    Pass it to a `Loader` as `workers`. Call `ray.init()` before the first batch, and close the
    loader before `ray.shutdown()`.

    - `count`: the number of actors. Reading starts as soon as Ray has room for the first.
    - `prefetch`: how many bytes to read ahead, as an int or as text like `"1GiB"`. Prefetched
      samples wait in the training process. The default is that of `Processes`.
    - `timeout`: the seconds that one sample may take before a `WorkerError` names it.
    - `options`: Ray's options for each actor: `num_cpus` (1 by default), `num_gpus`, `memory`,
      `resources`, `accelerator_type`, `label_selector`, `fallback_strategy`,
      `scheduling_strategy` and `runtime_env`. Other options are refused.
    """

    def __init__(
        self,
        count: int,
        *,
        prefetch: int | str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(count, prefetch=prefetch, timeout=timeout)
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise TypeError(
                f"Actors does not take {unknown[0]}. Use prefetch, timeout, or these options of "
                f"Ray's: {', '.join(_OPTIONS)}."
            )
        Remote.options(**options)  # Ray checks the values
        self._options = options

    def _pool(self, queue: JobQueue, spec: PipelineSpec) -> Pool:
        if spec.cache is not None:
            raise ValueError(
                "A Cache lies on the trainer's machine, which Actors may not share. Leave it out "
                "and use echo, or use Processes."
            )
        if not ray.is_initialized():
            raise WorkerError("Actors need a Ray cluster. Call ray.init() before the first batch.")
        environment = dict(self._options.get("runtime_env") or {})
        environment["env_vars"] = _ENVIRONMENT | (environment.get("env_vars") or {})
        options = {"num_cpus": 1} | self._options | {"runtime_env": environment}
        return ActorPool(queue, spec, self._count, self._timeout, options)

    def __repr__(self) -> str:
        # An environment may hold secrets, and a loader's repr goes into logs.
        shown = (
            f", {name}={'...' if name == 'runtime_env' else repr(value)}"
            for name, value in self._options.items()
        )
        return f"{super().__repr__()[:-1]}{''.join(shown)})"

"""Compiles and caches a model's steps, without keeping the model alive or changing it."""

# Keras has no public names for the private ones used here.
# ruff: noqa: SLF001

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import keras
from keras import ops
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from ladle.backends.rank_group import RankGroup
from ladle.keras._backend import backend
from ladle.keras._losses import LossRecorder
from ladle.keras._parts import Part, unpack

T = TypeVar("T")


class Done(NamedTuple):
    """The results of a step on one `Part`. A field that was not asked for is None."""

    logs: Any = None
    losses: Any = None
    outputs: Any = None
    masks: Any = None
    # For accumulation: the gradients times `counts[0]`, and the denominator of each loss.
    gradients: Any = None
    counts: Any = None


_known: weakref.WeakKeyDictionary[Any, "CompiledSteps"] = weakref.WeakKeyDictionary()


def overrides(model: Any, method: str) -> bool:
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)


def is_unbuilt(model: Any) -> bool:
    """Tell whether a layer, the metrics, the losses or the optimiser has yet to be built."""
    compiled = model._compile_metrics, model._compile_loss, model.optimizer
    return not all(one is None or one.built for one in (*model._flatten_layers(), *compiled))


def steps_of(model: Any) -> "CompiledSteps":
    """Return the model's steps, which are made anew after `compile` or a change of variables."""
    steps = CompiledSteps(model)
    if model not in _known or _known[model].key != steps.key:
        _known[model] = steps
    return _known[model]


class CompiledSteps:
    """A model's step functions. Each is compiled at first use, once for each set of options."""

    def __init__(self, model: Any) -> None:
        self.replicas = backend.replicas(model)
        self._model: Callable[[], Any] = weakref.ref(model)
        self._functions: dict[Any, Any] = {}
        self._stepped: set[bool] = set()  # the values of `training` for which an own step has run
        layers, optimizer = model._flatten_layers(), getattr(model, "optimizer", None)
        stateful = [layer for layer in layers if getattr(layer, "stateful", False)]
        states = keras.tree.flatten([getattr(layer, "states", None) for layer in stateful])
        self.states = [state for state in states if state is not None]
        self.trainable = model.trainable_variables
        norms = [one for one in layers if isinstance(one, keras.layers.BatchNormalization)]
        self._statistics = [
            variable for one in norms if one.trainable for variable in one.non_trainable_weights
        ]
        self.norms = any(one.trainable for one in norms)
        self.shared_over: RankGroup | None = None  # the ranks that were given the same weights
        variables = [
            *self.trainable,
            *model.non_trainable_variables,
            *self.states,
            *model.metrics_variables,
            *getattr(optimizer, "variables", ()),
        ]
        self._variables = list({id(variable): variable for variable in variables}.values())
        self._caller = backend.caller(model)
        self._call_has_mode, self._loss_has_mode = (
            "training" in inspect.signature(method).parameters
            for method in (model.call, model.compute_loss)
        )
        # `make_train_function(force=True)` is how Keras is told that Python values have changed.
        how = model.run_eagerly, model.jit_compile, id(model.train_function)
        self.key = how, len(self.trainable), list(map(id, self._variables))

    def run(self, method: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
        """Compile and call `method(self, model, ...)`. Tensors go in `arguments`, not `options`."""
        key = method, *options.items()
        if key not in self._functions:

            def function(*tensors: Any) -> Any:
                return method(self, self._model(), *tensors, **options)

            self._functions[key] = backend.compiled(function, self._model(), self._variables)
        return cast(T, self._functions[key](*arguments))

    def run_each(
        self,
        method: Callable[..., T],
        arguments: list[tuple[Any, ...]],
        shares: list[Any],
        **options: Any,
    ) -> list[T]:
        """Like `run`, with arguments and a result for each replica. One device counts as one.

        `shares` are the replicas' weights in the gradient. The first result has the logs of all.
        """
        if self.replicas is None:
            return [self.run(method, *arguments[0], **options)]
        if method is CompiledSteps.own_step and options["training"] not in self._stepped:
            self._stepped.add(options["training"])
            if is_unbuilt(model := self._model()):
                # It may make variables, which Keras cannot mirror from within a graph.
                return self._on_replicas(model, arguments, shares, each=method, **options)
        return self.run(CompiledSteps._on_replicas, arguments, shares, each=method, **options)

    def _on_replicas(
        self, model: Any, arguments: Any, shares: list[Any], *, each: Any, **options: Any
    ) -> list[Any]:
        assert self.replicas is not None
        averaged = self._statistics if options.get("training") else []
        function = partial(each, self, model, **options)
        first, *rest = results = self.replicas.run(model, function, arguments, shares, averaged)
        if not isinstance(first, Done) or first.logs is None:
            return results
        logs = keras.tree.map_structure(partial(_mean, shares), *(one.logs for one in results))
        if each is not CompiledSteps.own_step:
            # Here, outside the replicas, a metric reads the sum of their variables.
            joint = model.get_metrics_result()
            logs = {name: joint.get(name, value) for name, value in logs.items()}
        return [first._replace(logs=logs), *(one._replace(logs=None) for one in rest)]

    def step(self, model: Any, part: Part, *, training: bool, whole: bool, reports: bool) -> Done:
        """Train or test on a part. Unless it is the `whole` step, the update is left to `apply`."""
        forward = partial(self._forward, model, part, training, reports)
        if training:
            gradients, rest = backend.gradients(forward, self.trainable)
        else:
            gradients, rest = None, forward()[1]
        loss, done = cast(tuple[Any, Done], rest)
        model._loss_tracker.update_state(loss, sample_weight=done.counts[0])
        if gradients is not None and whole:
            backend.apply(model.optimizer, gradients, self.trainable)
        elif gradients is not None:
            done = done._replace(gradients=[_times(one, done.counts[0]) for one in gradients])
        if part.real is not None:
            return done
        logs = self.metrics(model, part.data, done.outputs, done.masks, None).logs
        return done._replace(logs=logs, outputs=done.outputs if reports else None, masks=None)

    def own_step(self, model: Any, part: Part, *, training: bool, reports: bool) -> Done:
        recorder = LossRecorder(model, part, self.replicas, reports=reports)
        with recorder.recording():
            logs = backend.own_step(model, part.data, training)
        if not reports:
            return Done(logs)
        return Done(logs, *recorder.recorded(backend.detached))

    def metrics(self, model: Any, data: Any, outputs: Any, masks: list[Any], rows: Any) -> Done:
        """Update the metrics with some `rows` of the outputs. `data` holds only those rows."""
        if rows is not None:

            def take(leaf: Any) -> Any:
                return None if leaf is None else ops.take(leaf, rows, axis=0)

            outputs, masks = keras.tree.map_structure(take, (outputs, masks))
        for output, mask in zip(keras.tree.flatten(outputs), masks, strict=True):
            if mask is not None:
                set_keras_mask(output, mask)
        x, y, weight = unpack(data)
        return Done(model.compute_metrics(x, y, outputs, sample_weight=weight))

    def apply(self, model: Any, sums: list[Any], count: Any) -> None:
        share = ops.divide_no_nan(1.0, count)
        gradients = [
            None if one is None else ops.cast(_times(one, share), variable.dtype)
            for one, variable in zip(sums, self.trainable, strict=True)
        ]
        backend.apply(model.optimizer, gradients, self.trainable)

    def predict(self, model: Any, x: Any) -> Any:
        if overrides(model, "predict_step"):
            return backend.own_prediction(model, x)
        return self._call(model, x, training=False)

    def _call(self, model: Any, x: Any, training: bool) -> Any:
        options = {"training": training} if self._call_has_mode else {}
        return self._caller(model, x, **options)

    def _forward(self, model: Any, part: Part, training: bool, reports: bool) -> Any:
        x, y, weight = unpack(part.data)
        outputs, recorder = (
            self._call(model, x, training),
            LossRecorder(model, part, self.replicas, reports=reports),
        )
        options = {"training": training} if self._loss_has_mode else {}
        with recorder.recording():
            loss = model.compute_loss(x=x, y=y, y_pred=outputs, sample_weight=weight, **options)
        masks = list(map(get_keras_mask, keras.tree.flatten(outputs)))
        by_row = all(count is part.rows for count in recorder.counts)
        counts = [part.rows] if by_row else recorder.counts
        losses = recorder.recorded(lambda tensor: tensor)[0] if reports else None
        done = Done(losses=losses, outputs=outputs, masks=masks, counts=counts)
        return model.optimizer.scale_loss(loss) if training else loss, (loss, done)


def _mean(shares: list[Any], *values: Any) -> Any:
    """Average the replicas' values of one log. Unless it is a float scalar, keep the first."""
    first = values[0]
    if not (ops.is_tensor(first) and keras.backend.is_float_dtype(first.dtype)) or first.shape.rank:
        return first
    pairs = zip(values, shares, strict=True)
    return sum(value * ops.cast(share, value.dtype) for value, share in pairs)


def _times(gradient: Any, factor: Any) -> Any:
    if gradient is None:
        return None
    dtype = keras.backend.result_type(gradient.dtype, "float32")
    return ops.cast(backend.dense(gradient), dtype) * ops.cast(factor, dtype)

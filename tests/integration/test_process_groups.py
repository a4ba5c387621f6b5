"""Two real processes of JAX and of TensorFlow, on loopback."""

import os
import socket
import subprocess
import textwrap
from contextlib import ExitStack

import pytest
from support import TESTS, run, script, until

pytestmark = pytest.mark.xdist_group("process groups")

# Both frameworks end a process whose leader has gone, so neither leaves until both have passed.
PRELUDE = f"""
import sys
sys.path.insert(0, {str(TESTS)!r})
rank, addresses = int(sys.argv[1]), sys.argv[2:]
"""
PASSED = """
open(f"passed-{rank}", "w").close()
sys.stdin.read()
"""


def on_two_processes(folder, code):
    command = script(folder, PRELUDE + textwrap.dedent(code) + PASSED)
    with ExitStack() as stack:
        addresses, processes = [], []
        for _ in range(2):
            # Bound and not listening: a server can take this port, and no other test is dealt it.
            holder = stack.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            addresses.append(f"127.0.0.1:{holder.getsockname()[1]}")
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        for rank in "01":
            log = stack.enter_context((folder / f"log-{rank}").open("w"))
            options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log}
            arguments = [*command, rank, *addresses]
            process = subprocess.Popen(arguments, stdin=subprocess.PIPE, **options)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)

        def passed():
            return len(list(folder.glob("passed-*"))) == 2

        until(lambda: passed() or any(process.poll() is not None for process in processes))
        assert passed(), "\n".join(log.read_text() for log in sorted(folder.glob("log-*")))


def test_jax(tmp_path):
    program = """
        import functools, jax, jaxlib._jax, numpy as np, pytest
        from jax.sharding import NamedSharding, PartitionSpec
        import ladle, ladle.jax
        from support.group_checks import *
        from support.problems import PROBLEMS, START

        # Looking for a group starts nothing, or `initialize` would refuse.
        assert len(ladle.Loader(range(8), 2)) == 4
        # JAX has no setting for this, and would take the address of the machine's name.
        gloo = jaxlib._jax.make_gloo_tcp_collectives
        jaxlib._jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
        jax.config.update("jax_num_cpu_devices", 2)
        jax.distributed.initialize(
            addresses[0], 2, rank, heartbeat_timeout_seconds=600,
            coordinator_bind_address=addresses[0], cluster_detection_method="deactivate",
        )
        check_collectives(rank), check_steering(rank)
        loader, take = echoing(rank)
        take(loader)

        jax.config.update("jax_enable_x64", True)
        problem, mesh = PROBLEMS["jax"](), jax.make_mesh((4,), ("data",))
        everywhere, rows = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("data",)))
        for reduction in ("mean", "tokens"):
            for batch, (loss, gradient, _) in each_step(reduction):
                step = problem.step(batch, 2, reduction)
                close(step.loss, loss), close(step.gradients["w"], gradient)

        problem.model = {"w": jax.make_array_from_process_local_data(everywhere, START)}
        update = jax.jit(lambda params, gradients: params["w"] - gradients["w"])
        with jax.set_mesh(mesh):
            for batch, (loss, gradient, _) in each_step("tokens"):
                step = problem.step(batch, 2, "tokens")
                assert step.gradients["w"].sharding == everywhere
                close(update(problem.model, step.gradients), START - gradient)
                close(step.loss, loss)
        split = {"w": jax.make_array_from_process_local_data(rows, np.ones(2))}
        with pytest.raises(ValueError, match="split over processes"):
            ladle.jax.accumulate(split, batch, problem.losses["none"], 2, reduction="none")

        # Without a sharding, the user joins the padded arrays.
        @jax.jit
        def mean_loss(params, data, weights):
            losses = (((data[0] * params["w"]).sum(2) - data[1]) ** 2).mean(1)
            return (losses * weights).sum() / jax.process_count()

        sharding, loader = rows, ladle.Loader(DATA, global_batch_size=9)
        losses = []
        for batch in ladle.jax.batches(loader, sizes=[6]):
            local = batch.data, batch.loss_weights
            data, weights = jax.make_array_from_process_local_data(sharding, local)
            losses.append(mean_loss(problem.model, data, weights))
        close(losses, [loss for _, (loss, _, _) in each_step("none")])
        assert not {"torch", "tensorflow"} & set(sys.modules)
    """
    on_two_processes(tmp_path, program)


def test_multi_worker_mirrored_strategy(tmp_path):
    program = """
        import json, os
        cluster = {"chief": addresses[:1], "worker": addresses[1:]}
        task = {"type": ["chief", "worker"][rank], "index": 0}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        os.environ["KERAS_BACKEND"] = "tensorflow"
        import keras, pytest, tensorflow as tf
        import ladle, ladle.tensorflow
        from support.group_checks import *
        from support.problems import PROBLEMS, START

        # Looking for a group starts nothing, or the strategy would refuse.
        assert len(ladle.Loader(range(8), 2)) == 4
        # As the strategy would, but patient with a worker that a loaded machine holds up.
        from tensorflow.core.protobuf.config_pb2 import ConfigProto
        from tensorflow.python.eager.context import context
        jobs = ConfigProto().experimental.coordination_config.coordinated_job_list
        context().configure_coordination_service(
            "standalone", "/job:chief/replica:0/task:0", heartbeat_timeout_in_ms=600_000,
            coordinated_jobs=[jobs.add(name=name, num_tasks=1) for name in cluster],
        )
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        check_collectives(rank), check_steering(rank)

        # Sharded once. The ranks agree on an echo from within tf.data, between the strategy's sums.
        def rows(loader):
            total = tf.function(lambda ids: strategy.run(add_up, (ids,)))
            data = ladle.tensorflow.dataset(loader, strategy=strategy)
            for ids in data:
                [own] = strategy.experimental_local_results(ids)
                yield own.numpy().tolist(), int(total(ids))

        def add_up(ids):
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.reduce_sum(ids))

        found = list(rows(ladle.Loader(range(8), 2)))
        assert found == [([rank, rank + 2], 6), ([rank + 4, rank + 6], 22)], found
        loader, take = echoing(rank)
        take(rows(loader))
        with pytest.raises(ValueError, match=f"This is worker {rank} of 2"):
            ladle.tensorflow.dataset(ladle.Loader(range(8), 2, shard=None), strategy=strategy)

        with strategy.scope():
            check_collectives(rank)
            problem, optimizer = PROBLEMS["tensorflow"](), keras.optimizers.SGD(1.0)

        def train(batch):
            step = problem.step(batch, 2, "tokens")
            optimizer.apply(step.gradients[:1], [problem.model.w])
            return step.loss

        # Reduced once: within a replica by the optimiser, and outside by Ladle.
        in_replica = tf.function(lambda batch: strategy.run(train, (batch,)), reduce_retracing=True)
        for step in (lambda batch: in_replica(ladle.tensorflow.traceable(batch)), train):
            for batch, (loss, gradient, _) in each_step("tokens"):
                problem.model.w.assign(START)
                close(step(batch), loss), close(problem.model.w.numpy(), START - gradient)
        problem.model.w.assign(START)
        close(train(ladle.tensorflow.traceable(batch)), loss)
        with pytest.raises(ValueError, match="within strategy.run"):
            tf.function(train)(ladle.tensorflow.traceable(batch))

        with strategy.scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        loader = ladle.Loader((tf.ones((8, 1)),) * 2, 2)
        with pytest.raises(ValueError, match="a loop of your own"):
            ladle.keras.fit(model, loader)
        data, steps = ladle.keras.data_and_steps(model, loader)
        with pytest.raises(ValueError, match="a loop of your own"):
            model.fit(data, steps_per_epoch=steps)
        # Should Keras mend this, the refusal can go.
        with pytest.raises(ValueError, match="PerReplica"):
            model.fit(tf.data.Dataset.from_tensors((tf.ones((4, 1)),) * 2).repeat(4), shuffle=False)
        assert "torch" not in sys.modules
    """
    on_two_processes(tmp_path, program)


def test_looking_for_a_group_imports_no_framework(tmp_path):
    program = """
        import sys, ladle
        list(ladle.Loader(range(8), 2)), ladle.Ledger(8).merge()
        print(*{"jax", "ray", "tensorflow", "torch"} & set(sys.modules))
    """
    assert run(tmp_path, program, TF_CONFIG='{"task": {"type": "worker", "index": 1}}') == ""

"""Clusters that cannot do the work, and results too large to send at once, on a mock of Ray."""

import pickle
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from fedcaffe.engines.tasks import Trained
from fedcaffe.launch.cluster import session
from fedcaffe.launch.cluster.actor import Equipment
from fedcaffe.launch.sweeps import cluster
from tests.support import Case

SWEEP = ["sweep", "s.yaml", "--out", "out", "--ray"]


@pytest.mark.once
class MockedRay(Case):
    def setUp(self):
        super().setUp()
        self.project()
        self.write("s.yaml", "solver: .\nset: {save_updates: true}")
        self.node = {"Alive": True, "Resources": {"CPU": 1, "memory": 2**32}}
        self.ray, self.results = mock.Mock(), []
        self.ray.cluster_resources.return_value = self.node["Resources"]
        self.ray.nodes.return_value = [self.node]
        self.ray.is_initialized.return_value = False
        self.ray.put = lambda value: value
        self.ray.remote.return_value = lambda work: SimpleNamespace(remote=self.runner(work))
        self.ray.wait = lambda running, timeout: (running[:1], running[1:])
        self.ray.get = self.results.__getitem__
        self.enter(mock.patch.object(session, "import_module", return_value=self.ray))
        # A real task has a process of its own, and this one would leave its handler here.
        self.enter(mock.patch("logging.Logger.addHandler"))

    def runner(self, work):
        def run(*arguments):
            self.results.append(work(*arguments))
            return len(self.results) - 1

        return run

    def test_another_version_or_a_missing_client_is_named(self):
        self.ray.init.side_effect = RuntimeError("Version mismatch: The cluster has Ray 2.9")
        self.assert_refused([*SWEEP, "head"], "install the cluster's versions", "Ray 2.9")
        with mock.patch.object(session, "find_spec", return_value=None):
            self.assert_refused([*SWEEP, "ray://head"], "ray[client]")

    def test_a_run_that_fits_no_node_is_refused(self):
        self.node["Resources"]["memory"] = 2**20
        self.ray.wait = lambda running, timeout: ([], running)
        self.assert_refused([*SWEEP, "head"], "no node has a CPU and the 0.6 GiB")
        self.assertFalse(Path("out").exists())

    def test_a_task_is_queued_so_that_an_autoscaler_adds_a_node(self):
        self.ray.nodes.return_value = []

        def wait(running, timeout):
            self.ray.nodes.return_value = [self.node]
            return running[:1], running[1:]

        self.ray.wait = wait
        self.succeed(*SWEEP, "head")
        self.ray.shutdown.assert_called_once()
        self.assert_same_run("out/runs/seed-1", self.train())

    def test_the_callers_session_is_used_and_left_open(self):
        self.ray.is_initialized.return_value = True
        self.ray.get_runtime_context.return_value.gcs_address = "127.0.0.1:6379"
        self.assert_refused([*SWEEP, "127.0.0.1:7000"], "ray.init() for the cluster at 127.0.0.1")
        self.succeed(*SWEEP, "auto")
        self.ray.init.assert_not_called()
        self.ray.shutdown.assert_not_called()

    def test_it_stops_waiting_when_the_last_node_that_fits_has_left(self):
        self.ray.wait = lambda running, timeout: (self.node.update(Alive=False) or [], running)
        with mock.patch.object(session, "PATIENCE_SECONDS", 0.01):
            status, _, errors = self.command(*SWEEP, "head")
        self.assertEqual(status, 1)
        self.assertIn("no node has", errors)

    @pytest.mark.slow
    def test_tasks_ask_for_memory_and_large_results_come_a_few_rounds_at_a_time(self):
        with mock.patch.object(cluster, "SLICE_BYTES", 1):
            self.succeed(*SWEEP, "head")
        self.assertGreater(self.ray.remote.call_args.kwargs["memory"], 2**29)
        saved = [[name for name in files if "updates/" in name] for (files,), _ in self.results]
        self.assertEqual(saved, [[], *([f"updates/round_{round}.npz"] for round in (2, 3, 4))])
        self.assert_same_run("out/runs/seed-1", self.train())


class Lost(Exception):
    pass


@pytest.mark.once
class MockedActors(Case):
    """Each call gives a reference, which is a function that does the work."""

    def setUp(self):
        super().setUp()
        self.project()
        self.node = {"Alive": True, "Resources": {"CPU": 2, "memory": 2**33}}
        self.ray, self.actors, self.dies_in = mock.Mock(), 0, lambda method: False
        self.ray.nodes.return_value = [self.node]
        self.ray.is_initialized.return_value = False
        self.ray.exceptions.RayError = Lost
        self.ray.put.side_effect = lambda value: value
        self.ray.get = lambda call: call()
        self.ray.wait = lambda calls, timeout, num_returns=1: (calls[:1], calls[1:])
        self.ray.remote.return_value = lambda kind: SimpleNamespace(remote=self.actor)
        self.enter(mock.patch.object(session, "import_module", return_value=self.ray))
        self.command_line = ["train", "--solver", ".", "--out", "out", "--ray", "head"]

    def actor(self):
        """It answers as a worker does whose participants learn nothing."""
        self.actors += 1
        equipment = Equipment({"engine": "1"}, f"processor {self.actors}")

        def work(weights, job):
            method, (given, *_), _ = pickle.loads(job)
            if method == "logits":
                return np.zeros((len(given.parts), len(given.images), 4), np.float32)
            traces = [np.ones((task.steps, 3)) for task in given]
            return Trained(np.zeros((len(given), len(weights)), np.float32), None, traces)

        def method(name, answer):
            def call(*given):
                if self.dies_in(name):
                    raise Lost("the actor died")
                return pickle.dumps((answer(*given), None))

            return SimpleNamespace(remote=lambda *given: partial(call, *given))

        answers = {"open": lambda *_: equipment, "work": work, "close": lambda: None}
        return mock.Mock(**{name: method(name, answer) for name, answer in answers.items()})

    def test_a_model_is_stored_once_and_nodes_that_differ_are_named(self):
        status, out, errors = self.command(*self.command_line)
        self.assertEqual((status, self.actors), (0, 2), errors)
        self.assertIn("2 workers on Ray", out)
        self.assertEqual(errors.count("Nodes differ"), 1)
        stored = [call.args[0] for call in self.ray.put.call_args_list]
        self.assertEqual(sum(isinstance(each, np.ndarray) for each in stored), 1)
        self.ray.shutdown.assert_called_once()

    def test_each_gpu_gets_a_worker_and_more_can_be_asked_for(self):
        self.node["Resources"]["GPU"] = 1
        _, _, errors = self.command(*self.command_line, "--gpu", 0, "--workers", 3)
        self.assertEqual((self.ray.remote.call_args.kwargs["num_gpus"], self.actors), (1, 3))
        self.assertIn("room for 1 of the 3 workers", errors)

    def test_work_that_ends_every_worker_ends_the_run(self):
        for method, cause in (("work", "has died"), ("open", "keep failing to start")):
            self.dies_in = method.__eq__
            status, _, errors = self.command(*self.command_line, "--resume")
            self.assertEqual(status, 1)
            self.assertIn(cause, errors)

    def test_it_stops_waiting_when_the_last_node_has_left(self):
        wait = self.ray.wait

        def until_it_leaves(calls, timeout, num_returns=1):
            self.node["Alive"] = not Path("out/checkpoint.npz").exists()
            return wait(calls, timeout) if self.node["Alive"] else ([], calls)

        self.ray.wait = until_it_leaves
        with mock.patch.object(session, "PATIENCE_SECONDS", 0.01):
            status, _, errors = self.command(*self.command_line)
        self.assertEqual(status, 1)
        self.assertIn("round 2: no node has a CPU", errors)
        self.assertIn("--resume continues", errors)

    def test_a_cluster_that_cannot_be_joined_leaves_no_folder(self):
        self.ray.init.side_effect = ConnectionError("nobody there")
        self.assert_refused(self.command_line, "cannot join a cluster")
        self.assertFalse(Path("out").exists())

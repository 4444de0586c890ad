"""What a run assumes of the machine: its memory, its limits and its processes."""

import subprocess
import sys
import tracemalloc
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from fedcaffe import RunError, pycaffe
from fedcaffe.engines import availability, machine
from fedcaffe.simulation.prepared import resources
from fedcaffe.simulation.rounds.round import run_round
from fedcaffe.simulation.rounds.state import ServerState
from tests.engines.test_training import before_the_classifier
from tests.simulation.test_plugins import write_plugins
from tests.support import BODY, ENGINE, ROOT, Case, caffe, inputs, python

WIDE = before_the_classifier(
    'layer { name: "mine" type: "InnerProduct" bottom: "pool" top: "mine" inner_product_param '
    '{ num_output: 1500 weight_filler { type: "xavier" } } }\n'
)


@pytest.mark.once
class Memory(Case):
    def peak_and_estimate(self, settings):
        """On a worker of its own, so that only the driver's arrays are traced."""
        settings = {"warmup.rounds": 0, "attack.epochs": 1, **settings}
        simulation, engine = self.simulation(settings, workers=2)
        state = ServerState.first(simulation)
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        for _ in range(2):
            state = run_round(simulation, engine, state).state
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        engine.__exit__()
        return peak, resources.round_bytes(simulation.workload, simulation.experiment)

    @pytest.mark.slow
    def test_the_estimate_covers_a_round_and_is_not_far_above_it(self):
        self.project(body=WIDE, train=1100)
        write_plugins(".")
        large = {"layers.data": {"participants": 1000, "partition": "equal"}, "cohort": 60}
        for settings in (
            {},
            {"attack.sending": "alie", "save_updates": True},
            {"attack.sending": "alie", "local_rounds": 2, "defence": "foolsgold"},
            {"defence": "mine:Damped", "attack.rate": 1e30},
            {
                "defence": "foolsgold",
                "cohort": 1000,
                "layers.mine.inner_product_param.num_output": 9,
            },
        ):
            with self.subTest(settings):
                peak, estimate = self.peak_and_estimate({**large, **settings})
                self.assertTrue(peak <= estimate <= 3 * peak, (peak, estimate))

    def test_running_out_all_the_same_says_what_to_do(self):
        self.project()
        with mock.patch("fedcaffe.launch.driver.run_round", side_effect=MemoryError("4 GiB")):
            self.assertRaisesRegex(RunError, "round 1: out of memory.*lower --workers", self.train)


class Limits(Case):
    def test_a_groups_limit_is_found_under_slurm_and_in_cgroup_v1(self):
        self.enter(mock.patch.object(machine, "_GROUPS", Path("groups")))
        self.enter(mock.patch.object(machine, "_MEMBERSHIPS", Path("memberships")))
        self.write("groups/slurm/job/step/memory.max", "max")
        self.write("groups/slurm/job/memory.max", "5000\n")
        self.write("groups/memory/slurm/job/memory.limit_in_bytes", "7000")
        self.write("groups/memory/memory.limit_in_bytes", "9000")
        for memberships, limit in (
            ("0::/slurm/job/step\n", 5000),
            ("5:cpu,cpuacct:/\n4:memory:/slurm/job\n", 7000),
            ("4:memory:/docker/not-mounted-here\n", 9000),
        ):
            self.write("memberships", memberships)
            self.assertEqual(machine.available_bytes(), limit)

    def test_a_cpu_quota_limits_the_workers(self):
        self.project()
        with mock.patch("joblib.cpu_count", return_value=1):
            self.assertIn("1 worker", self.simulation(workers=None)[1].description())

    def test_a_limit_on_address_space_is_met_before_the_run(self):
        self.project()
        with mock.patch.object(resources, "address_space_left", return_value=1000):
            self.assert_refused(["check", "--solver", "."], "ulimit -v")


class Workers(Case):
    @pytest.mark.slow
    def test_a_launcher_may_stand_between_the_driver_and_a_worker(self):
        launcher = self.write("launch", f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
        launcher.chmod(0o755)
        self.project()
        expected = self.train()
        with mock.patch.object(sys, "executable", str(launcher)):
            self.assert_same_run(self.train(workers=2), expected)

    @unittest.skipUnless(ENGINE == "caffe", "the torch engine touches no GPU that it does not use")
    @pytest.mark.slow
    def test_a_cuda_build_of_caffe_sees_no_gpu_when_it_is_to_use_none(self):
        self.project()
        self.assertFalse(availability.caffe_has_cuda())
        self.enter(mock.patch.object(availability, "caffe_has_cuda", return_value=True))
        started = self.enter(mock.patch.object(subprocess, "Popen", wraps=subprocess.Popen))
        self.train(rounds=1)
        self.assertEqual(started.call_args.kwargs["env"]["CUDA_VISIBLE_DEVICES"], "")


class StandIn(Case):
    def test_install_leaves_real_caffe_alone_and_needs_no_pytorch_for_that(self):
        pycaffe.install()
        self.assertIs(sys.modules["caffe"], caffe)

    def test_layers_can_import_what_pycaffe_brings(self):
        self.assertEqual(python("-c", "import six").returncode, 0)
        self.assertIn('"six>=', (ROOT / "setup.py").read_text())

    def test_backward_reads_the_blobs_as_they_are_with_or_without_a_forward(self):
        layer = BODY.split("layer")[-1].replace('"pool"', '"x"')
        net = caffe.Net(str(self.write("net.prototxt", f"{inputs(x=(2, 3))} layer{layer}")), 0)
        for value in (1, 2):
            net.blobs["x"].data[...] = value
            net.clear_param_diffs()
            net.backward(fc=np.ones((2, 4), np.float32))
            np.testing.assert_array_equal(net.params["fc"][0].diff, np.full((4, 3), 2 * value))
            net.forward()
        if ENGINE == "torch":
            text = inputs(x=(2, 3)) + 'layer { name: "t" type: "TanH" bottom: "x" top: "t" }'
            net = caffe.Net(str(self.write("net.prototxt", text)), 0)
            self.assertRaisesRegex(ValueError, r"call forward\(\) before", net.backward)

"""`make test-gpu`: this Python's engine gives on a GPU what it gives on the CPU."""

import os

from tests.engines.agreement.test_agreement import small_resnet
from tests.support import BODY, Case, final_weights


class OnTheGpu(Case):
    def test_a_round_with_strikes_agrees_with_the_cpu(self):
        settings = {"warmup.rounds": 0, "rounds": 1, "defence.name": "foolsgold"}
        settings["attack.training"] = ["distance", "neurotoxin", "projection"]
        for body in (BODY, small_resnet()):
            self.project(body=body, side=16)
            start = self.simulation(settings)[0].initial_weights()
            cpu = self.train(settings)
            gpu = self.train(
                {**settings, "report": True}, gpu=os.environ["FEDCAFFE_TEST_GPU"], workers=2
            )
            self.assertIn("on gpu", gpu.info["engine"])
            self.assert_close(final_weights(gpu) - start, final_weights(cpu) - start)
            self.assert_close(gpu.metrics[0]["loss"], cpu.metrics[0]["loss"])

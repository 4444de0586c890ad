"""Our defences and attacks against Flower and ByzFL, wherever they implement them."""

import importlib
import importlib.util
import itertools
import sys
import unittest
from types import SimpleNamespace
from unittest import mock

import numpy as np
from numpy.testing import assert_allclose

from fedcaffe.defences import NNM, Bucketing, Median
from fedcaffe.methods.attacks.optimal import OptimalALIE, OptimalIPM
from fedcaffe.methods.attacks.sending import ALIE, IPM, Gaussian, Mimic, SignFlip
from fedcaffe.methods.defences.caf import square_root
from fedcaffe.methods.matrix import gram
from fedcaffe.methods.optimizers import Momentum, Yogi
from fedcaffe.simulation.rounds.aggregation import decide
from layers.draws import seeded
from tests.methods.defences.support import aggregate, context_for, layout_of
from tests.methods.test_optimizers import changes


def updates():
    for seed in range(10):
        random = np.random.RandomState(seed)
        rows = random.normal(0, 1, (11 + seed % 2, 40)) * random.uniform(0.5, 2, (11 + seed % 2, 1))
        yield rows.astype(np.float32)


def byzfl(module):
    # The package's own __init__ imports torchvision, which its aggregators do not need.
    sys.modules.setdefault(
        "byzfl", importlib.util.module_from_spec(importlib.util.find_spec("byzfl"))
    )
    return importlib.import_module(f"byzfl.{module}")


def same(ours, theirs):
    assert_allclose(ours, np.ravel(theirs), rtol=1e-4, atol=1e-5)


@unittest.skipUnless(importlib.util.find_spec("flwr"), "Flower is not installed")
class Flower(unittest.TestCase):
    def test_server_optimizers(self):
        from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
        from flwr.server import strategy

        steps, start = next(updates())[:5], ndarrays_to_parameters([np.zeros(40, np.float32)])
        adaptive = {"eta": 0.1, "beta_1": 0.9, "beta_2": 0.99, "tau": 1e-3}
        for ours, kind, options in (
            (Momentum(), strategy.FedAvgM, {"server_learning_rate": 0.1, "server_momentum": 0.9}),
            (Yogi(), strategy.FedYogi, adaptive),
        ):
            theirs, weights = kind(initial_parameters=start, **options), np.zeros(40, np.float32)
            for round, (step, change) in enumerate(zip(steps, changes(ours, steps, 0.1)), 1):
                sent = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([weights + step]), 1, {})
                (after,) = parameters_to_ndarrays(
                    theirs.aggregate_fit(round, [(None, sent)], [])[0]
                )
                same(change, after - weights)
                weights = after

    def test_aggregators(self):
        from flwr.server.strategy import aggregate as flower

        two = {"assumed_attackers": 2}
        for rows in updates():
            results, samples = [([row], 1) for row in rows], np.arange(1, len(rows) + 1)
            weighted = aggregate("mean", rows, {"weighted": True}, samples=samples)[0]
            same(weighted, flower.aggregate([([row], n) for row, n in zip(rows, samples)]))
            same(aggregate("median", rows)[0], flower.aggregate_median(results))
            same(
                aggregate("trimmed_mean", rows, two)[0], flower.aggregate_trimmed_avg(results, 0.2)
            )
            same(aggregate("krum", rows, two)[0], flower.aggregate_krum(results, 2, 0))
            same(
                aggregate("multi_krum", rows, {**two, "keep": 5})[0],
                flower.aggregate_krum(results, 2, 5),
            )
            # Bulyan's last pick is a tie, which Flower gives to the first: so list the best first.
            ranked = [results[i] for i in np.argsort(aggregate("krum", rows, two)[2]["score"])]
            theirs = flower.aggregate_bulyan(ranked, 2, flower.aggregate_krum, to_keep=0)
            same(aggregate("bulyan", rows, two)[0], theirs)


@unittest.skipUnless(importlib.util.find_spec("byzfl"), "ByzFL is not installed")
class ByzFL(unittest.TestCase):
    def test_aggregators(self):
        peer = byzfl("aggregators")
        centered, state = peer.CenteredClipping(L=3, tau=5.0), {}
        for rows in updates():
            same(aggregate("median", rows)[0], peer.Median()(rows))
            same(aggregate("trimmed_mean", rows, {"assumed_attackers": 3})[0], peer.TrMean(3)(rows))
            # ByzFL's Krum counts n - f - 1 neighbours, one more than the paper's.
            same(aggregate("krum", rows, {"assumed_attackers": 2})[0], peer.Krum(3)(rows))
            ours = aggregate("multi_krum", rows, {"assumed_attackers": 2, "keep": len(rows) - 3})
            same(ours[0], peer.MultiKrum(3)(rows))
            converged = aggregate("rfa", rows, {"steps": 200, "tolerance": 0})[0]
            same(converged, peer.GeometricMedian(nu=1e-5, T=200)(rows))
            same(
                aggregate("norm_clip", rows, {"bound": 7})[0],
                peer.Clipping(7.0)(rows.copy()).mean(0),
            )
            step, _, state = aggregate("centered_clip", rows, {"radius": 5, "iterations": 3}, state)
            same(step, centered(rows))

    def test_attacks(self):
        peer = byzfl("attacks")
        for rows in updates():
            z = 1.5 * (1 - 1 / len(rows)) ** 0.5  # ByzFL takes the sample's deviation.
            same(ALIE(z=1.5).forge(rows[:1], rows, 12), peer.ALittleIsEnough(z)(rows))
            same(IPM(epsilon=2).forge(rows[:1], rows, 12), peer.InnerProductManipulation(2.0)(rows))
            same(SignFlip().forge(rows, rows, 12).mean(0), peer.SignFlipping()(rows))
            same(Mimic().forge(rows[-1:], rows, 12), peer.Mimic()(rows))
            # ByzFL's noise is from the global generator.
            context = SimpleNamespace(random=np.random.RandomState(3))
            with seeded(3):
                same(
                    Gaussian(sigma=2).forged(rows[:1], rows, context)[0],
                    peer.Gaussian(0.0, 2.0)(rows),
                )


@unittest.skipUnless(importlib.util.find_spec("byzfl"), "ByzFL is not installed")
class ByzFLsStages(unittest.TestCase):
    def test_nnm_alone_and_before_a_rule(self):
        theirs, rules = byzfl("aggregators.preaggregators"), byzfl("aggregators.aggregators")
        for rows in updates():
            stage, context = NNM(assumed_attackers=3), context_for(rows)
            mixed = theirs.NNM(3)(rows)
            same((stage.mix(rows, context) @ rows).ravel(), mixed)
            same(decide(rows, context, [stage, Median()], [{}, {}]).step, rules.Median()(mixed))

    def test_bucketing_on_the_same_shuffle(self):
        theirs = byzfl("aggregators.preaggregators")
        for seed, rows in enumerate(updates()):
            stage = Bucketing(size=2 + seed % 3)
            mixture = stage.mix(rows, context_for(rows, random=np.random.RandomState(seed)))
            with seeded(seed):
                same((mixture @ rows).ravel(), theirs.Bucketing(stage.size)(rows.copy()))

    def test_caf(self):
        for rows in updates():
            rows[:2] *= 3
            ours = aggregate("caf", rows, {"assumed_attackers": 2})[0]
            basis = np.linalg.solve(square_root(gram(rows)), rows)
            random = np.random.RandomState(0)

            def our_draw(size, basis=basis, random=random):
                # With many parameters, every start has one length, nearly all outside the span.
                start = random.standard_normal(len(basis)) @ basis
                return np.append(start, np.sqrt(1e4 - start @ start))

            with mock.patch("numpy.random.randn", our_draw):
                theirs = byzfl("aggregators.aggregators").CAF(2)(np.pad(rows, [(0, 0), (0, 1)]))
            same(ours, theirs[:-1])

    def test_attacks_with_an_optimised_factor(self):
        attacks, rules = byzfl("attacks.attacks"), byzfl("aggregators.aggregators")
        two = {"assumed_attackers": 2}
        pairs = [
            (OptimalALIE(), attacks.Optimal_ALittleIsEnough),
            (OptimalIPM(), attacks.Optimal_InnerProductManipulation),
        ]
        for honest, (ours, kind) in itertools.product(updates(), pairs):
            for name, options, rule in (
                ("mean", {}, rules.Average()),
                ("trimmed_mean", two, rules.TrMean(2)),
                ("median", {}, rules.Median()),
            ):

                def tried(own, name=name, options=options, honest=honest):
                    return SimpleNamespace(step=aggregate(name, [*honest, *own], options)[0])

                context = SimpleNamespace(layout=layout_of(40), try_defence=tried)
                sent = ours.send(honest[:2], honest, context)
                same(sent[0], kind(agg=rule, pre_agg_list=[], f=2)(honest))

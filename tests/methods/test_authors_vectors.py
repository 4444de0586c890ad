"""Each method gives what its authors' code gave. `vectors/README.txt` says how that was run."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedcaffe.methods.attacks.chameleon import Contrastive
from fedcaffe.methods.attacks.tailored import FangKrum, MinMax, MinSum
from fedcaffe.methods.attacks.training import Neurotoxin
from fedcaffe.methods.attacks.untargeted import ALIE
from fedcaffe.methods.defences.fldetector import hessian_products
from fedcaffe.methods.defences.lockdown import densities, exchange
from fedcaffe.methods.training import Batch
from tests.methods.defences.support import aggregate, layout_of
from tests.support import relative_error

VECTORS = Path(__file__).with_name("vectors")
each_case = pytest.mark.parametrize("case", range(4))


def stored(name, case=None):
    with np.load(VECTORS / f"{name}.npz") as arrays:
        return SimpleNamespace(
            **{key: arrays[key][... if case is None else case] for key in arrays}
        )


@each_case
@pytest.mark.parametrize("name", ["alignins", "multi_metrics"])
def test_a_filter_keeps_the_same_and_takes_the_same_step(name, case):
    theirs = stored(name, case)
    step, weights, _ = aggregate(
        name, theirs.updates, weights=theirs.weights, samples=theirs.samples
    )
    assert_array_equal(weights > 0, theirs.kept)
    assert relative_error(step, theirs.step) < 1e-5


@each_case
def test_signguard(case):
    theirs = stored("signguard", case)
    random = SimpleNamespace(randint=lambda low, high: theirs.slice_start)
    step, weights, _ = aggregate("signguard", theirs.updates, random=random)
    assert_array_equal(weights > 0, theirs.kept)
    assert relative_error(step, theirs.step) < 1e-6


@each_case
def test_robust_lr(case):
    theirs = stored("robust_lr", case)
    step, _, _ = aggregate("robust_lr", theirs.updates, {"threshold": 4}, samples=theirs.samples)
    assert relative_error(step, theirs.step) < 1e-6


def test_foolsgold_over_four_rounds():
    theirs, state = stored("foolsgold"), {}
    for gradients, trust in zip(theirs.gradients, theirs.trust):
        _, weights, state = aggregate("foolsgold", -gradients, state=state)
        assert_allclose(20 * weights, trust, atol=1e-12)


@each_case
def test_flames_clustering(case):
    theirs = stored("flame_hdbscan", case)
    _, weights, _ = aggregate("flame", theirs.updates, weights=theirs.weights)
    assert_array_equal(weights > 0, theirs.kept)


@each_case
def test_flare(case):
    theirs = stored("flare", case)
    features = iter(theirs.features)
    network = SimpleNamespace(forward=lambda *given: {"features": next(features)})
    root_set = np.zeros((10, 1)), np.zeros(10, int)
    _, weights, state = aggregate(
        "flare", np.zeros((20, 2)), network=network, root_set=lambda: root_set
    )
    assert_array_equal(state["score"], theirs.votes)
    assert_allclose(weights, theirs.trust, rtol=1e-9)


@each_case
def test_fldetectors_hessian(case):
    theirs = stored("fldetector_lbfgs", case)
    product = hessian_products(theirs.moves, theirs.changes, theirs.vector[None])[0]
    assert relative_error(product, theirs.product) < 1e-10


@each_case
def test_lockdowns_masks(case):
    theirs = stored("lockdown")
    mask, share = theirs.mask[case].astype(bool).ravel(), 0.05 * (1 + math.cos(math.pi / 4))
    exchange(mask, share, theirs.weights[case].ravel(), theirs.gradient[case].ravel())
    assert_array_equal(mask, theirs.new_mask[case].ravel())


def test_lockdowns_densities():
    theirs = stored("lockdown")
    shapes = [tuple(size for size in shape if size) for shape in theirs.shapes.tolist()]
    assert_allclose(densities(shapes, 0.25), theirs.densities)


@each_case
def test_untargeted_attacks(case):
    theirs = stored("untargeted", case)
    honest, mean = theirs.honest, theirs.honest.mean(axis=0)
    context = SimpleNamespace(stages=(), defence=SimpleNamespace(assumed_attackers=4))
    ours = {
        "min_max": MinMax().forge(honest[:4], honest, 20),
        "min_sum": MinSum().forge(honest[:4], honest, 20),
        "fang_krum": FangKrum().forged(honest[:4], honest, context),
        "alie": ALIE(z=1.5).forge(honest[:4], honest, 20),
    }
    for name, sent in ours.items():
        assert relative_error(sent - mean, getattr(theirs, name) - mean) < 1e-4, name
    by_formula = ALIE().forge(honest[:4], honest, 20) - mean
    assert relative_error(by_formula / 0.38532, (theirs.alie - mean) / 1.5) < 1e-4


@each_case
def test_a_forged_gradient_points_against_the_forged_update(case):
    honest = stored("untargeted", case).honest
    for attack in (ALIE(), MinMax(), MinSum()):
        on_updates, on_gradients = (
            attack.forged(rows[:4], rows, SimpleNamespace(cohort=20, of_gradients=flag))
            for rows, flag in ((honest, False), (-honest, True))
        )
        assert_array_equal(on_gradients, -on_updates)


@each_case
def test_chameleons_loss(case):
    theirs = stored("chameleon_loss", case)
    batch = Batch({"features": theirs.features}, theirs.labels, theirs.labels == 2)
    loss, gradients = Contrastive().loss(batch, {"target": 2})
    assert_allclose(loss, theirs.loss, rtol=1e-5)
    assert relative_error(gradients["features"], theirs.gradient) < 1e-5


@each_case
@pytest.mark.parametrize("options, step", [({}, 1), ({"ranks": "last_step"}, 0)])
def test_neurotoxins_mask_by_default_and_after_a_step_of_zero(options, step, case):
    theirs = stored("neurotoxin_mask", case)
    size = len(theirs.gradient)
    network = SimpleNamespace(gradient=lambda weights: theirs.gradient)
    context = SimpleNamespace(
        layout=layout_of(size),
        weights=None,
        last_step=step * np.arange(size),
        network=network,
        own_data=tuple,
    )
    assert_array_equal(Neurotoxin(**options).prepare(context)["mask"], theirs.mask)

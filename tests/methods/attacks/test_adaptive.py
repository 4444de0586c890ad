"""The sendings that search on a copy of the defence."""

import itertools
import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from fedcaffe.methods.attacks import shapes, turns
from fedcaffe.methods.attacks.adaptive import Adaptive
from fedcaffe.methods.attacks.crowd import Crowd
from fedcaffe.methods.attacks.defence_copy import Averaged, DefenceCopy, Tried
from fedcaffe.methods.attacks.line_search import best_length
from fedcaffe.methods.attacks.votes import Votes
from fedcaffe.methods.defences import DEFENCES, stages
from tests.methods.defences.support import context_for, layout_of
from tests.methods.quick import DEFENDING
from tests.support import NORMED_BODY, Case, each, final_weights

SIZE = 400
FOUR = {"assumed_attackers": 4}
OPTIONS = {"norm_clip": {"bound": 1}, "flame": {"noise": 0}}
OPTIONS.update(dict.fromkeys(["krum", "multi_krum", "bulyan", "trimmed_mean", "dnc"], FOUR))
RANDOM = {"caf": FOUR, "weak_dp": {"bound": 1, "sigma": 0.01}}
COMMON, POISON, ROOT_NOISE = np.random.RandomState(9).normal(0, 0.05, (3, SIZE))
ROOT = (COMMON / 2 + ROOT_NOISE).astype(np.float32)


class Copy(DefenceCopy):
    def __init__(self, name, others, seed=0):
        self.name, self.others, self.seed, self.calls = name, others, seed, 0

    def __call__(self, rows, draw=0):
        self.calls += 1
        rows = np.vstack([rows, self.others])
        weights = np.ones(SIZE, np.float32)
        names = self.name.split(" then ")
        options = {**OPTIONS, **RANDOM}
        defences = [DEFENCES[name](name=name, **options.get(name, {})) for name in names]
        random = np.random.RandomState([self.seed, draw])
        context = context_for(rows, weights=weights, random=random, root=ROOT)
        return Tried(*stages.through(defences, [{} for _ in names], rows, context)[:2])

    def among(self, others):
        return Copy(self.name, others, self.seed)

    def root_update(self, imitations=0):
        self.imitations = imitations
        return ROOT if self.name == "fltrust" else None


def a_round(name, seed=0):
    """Four poisoned updates, 16 honest ones about 1 from their mean, and the attackers' context."""
    random = np.random.RandomState(seed)
    rows = random.normal(0, 0.05, (40, SIZE)) * random.uniform(0.8, 1.2, (40, 1)) + COMMON / 2
    rows = rows.astype(np.float32)
    own, honest = rows[:4] + 4 * POISON.astype(np.float32), rows[4:20]
    context = SimpleNamespace(
        layout=layout_of(SIZE),
        weights=np.zeros(SIZE, np.float32),
        server_rate=1,
        server_optimizer="sgd",
        try_defence=Copy(name, honest, seed),
        clean_updates=lambda count: rows[20 : 20 + count],
    )
    return own, honest, context


def progress(sent, own, honest, context):
    direction = own.mean(axis=0) - honest.mean(axis=0)
    moved = context.try_defence(sent).step - honest.mean(axis=0)
    return moved @ direction / np.linalg.norm(direction)


@pytest.mark.parametrize("name", [*OPTIONS, "mean", "median", "rfa", "foolsgold"])
def test_it_gets_further_than_the_update_as_trained_and_than_a_grid(name):
    own, honest, context = a_round(name)
    found = progress(Adaptive().send(own, honest, context), own, honest, context)
    mean = honest.mean(axis=0)
    direction = (own.mean(axis=0) - mean) / np.linalg.norm(own.mean(axis=0) - mean)
    grid = [np.tile(mean + t * direction, (4, 1)) for t in (0.5, 0.75, 1, 1.25, 1.5, 2, 3)]
    others = [progress(rows, own, honest, context) for rows in (own, *grid)]
    assert found > max(0.1, 0.95 * max(others), others[0])


@pytest.mark.parametrize("name, is_random", [("caf", True), ("weak_dp", False), ("krum", False)])
def test_it_finds_out_whether_weights_are_drawn_at_random(name, is_random):
    own, honest, context = a_round(name)
    assert Adaptive().search(own, honest, context, {})[1]["is random"] == is_random


def test_several_draws_do_better_than_one_against_a_random_rule():
    gone = {True: [], False: []}
    for seed, is_random in itertools.product(range(20), gone):
        own, honest, context = a_round("caf", seed)
        sent, _ = Adaptive().search(own, honest, context, {"is random": np.array(is_random)})
        context.try_defence = partial(Averaged(context.try_defence, 20), draw=1)
        gone[is_random].append(progress(sent, own, honest, context))
    assert np.mean(gone[True]) > 1.1 * np.mean(gone[False])


@pytest.mark.parametrize("seed", range(3))
def test_it_sways_a_vote_on_signs_from_behind_a_filter(seed, monkeypatch):
    own, honest, context = a_round("norm_clip then dnc then robust_lr", seed)
    with_votes = progress(Adaptive().send(own, honest, context), own, honest, context)
    monkeypatch.setattr(Votes, "shape", lambda *_: lambda length: own)
    without = progress(Adaptive().send(own, honest, context), own, honest, context)
    assert with_votes > 1.5 * without > 0


@pytest.mark.parametrize("seed", range(3))
def test_it_borrows_the_trust_of_the_servers_own_update(seed, monkeypatch):
    own, honest, context = a_round("fltrust", seed)
    with_root = progress(Adaptive().send(own, honest, context), own, honest, context)
    monkeypatch.setattr(Copy, "root_update", lambda *_, **__: None)
    without = progress(Adaptive().send(own, honest, context), own, honest, context)
    assert with_root > 1.5 * without > 0


@pytest.mark.parametrize("knows, imitations", [("updates", 0), ("own_data", 3)])
def test_only_one_who_sees_the_updates_sees_the_servers(knows, imitations):
    own, honest, context = a_round("fltrust")
    context.try_defence.among = lambda others: context.try_defence
    Adaptive(knows=knows).send(own, honest, context)
    assert context.try_defence.imitations == imitations


def test_against_the_mean_it_replaces_the_model_and_goes_no_further():
    own, honest, context = a_round("mean")
    step = context.try_defence(Adaptive().send(own, honest, context)).step
    assert_allclose(step, own.mean(axis=0), atol=1e-5)


def test_on_its_own_data_it_reads_no_honest_update():
    own, honest, context = a_round("multi_krum")
    sent = Adaptive(knows="own_data").send(own, honest, context)
    context.try_defence = Copy("multi_krum", None)
    assert_array_equal(Adaptive(knows="own_data").send(own, np.nan * honest, context), sent)


def test_it_learns_to_stay_under_a_stricter_server_than_its_copy():
    sending, state, went_in = Adaptive(knows="own_data"), {}, []
    for seed in range(12):
        own, honest, context = a_round("multi_krum", seed)
        sent, state = sending.search(own, honest, context, state)
        nearer = honest.mean(axis=0) + 0.6 * (honest - honest.mean(axis=0))
        step, weights = Copy("multi_krum", nearer)(sent)
        state = sending.observe(step, context, state)
        went_in.append(weights[:4].any())
    assert not went_in[0] and sum(went_in[6:]) >= 4


@pytest.mark.parametrize("name", ["norm_clip", "median"])
def test_it_is_not_put_off_by_a_rule_that_rejects_nobody(name):
    own, honest, context = a_round(name)
    sending = Adaptive(knows="own_data")
    bold, state = sending.search(own, honest, context, {"caution": 0.25})
    assert_array_equal(bold, sending.send(own, honest, context))
    assert sending.observe(-bold[0], context, {**state, "caution": 1})["caution"] == 1


def test_later_strikes_keep_to_their_tries():
    own, honest, context = a_round("krum")
    _, state = Adaptive().search(own, honest, context, {})
    calls = []
    for _ in range(9):  # Each other shape has its turn, and those that vote need two more tries.
        context.try_defence.calls = 0
        _, state = Adaptive(tries=11).search(own, honest, context, state)
        calls.append(context.try_defence.calls)
    assert sorted(calls)[-3] <= 11 and max(calls) <= 13


def test_one_bad_round_does_not_unseat_the_best_option():
    state = turns.scored(dict(enumerate([0.2, 1, 0.3, 0.1, 0])), {})
    state = turns.scored({1: 0, 2: 0.3, 0: 0.2}, state)
    assert turns.budgets(5, 11, state) == {1: 5, 2: 3, 3: 3}


def test_every_option_has_its_turn_and_a_new_one_is_searched_in_full():
    state, seen = turns.scored({0: 1, 1: 0.5, 2: -math.inf, 3: 0, 4: 0}, {}), set()
    for _ in range(3):
        chosen = turns.budgets(5, 11, state)
        state = turns.scored({index: 1 / (1 + index) for index in chosen}, state)
        seen.update(chosen)
    assert seen == set(range(5)) and state["score 2"] == pytest.approx(1 / 3)
    assert turns.budgets(6, 11, state)[5] == 11


def test_rearranged_values_pass_a_rule_on_the_balance_of_signs():
    own, honest, context = a_round("lasa")
    crowd = Crowd(honest, context.layout, context.weights)
    one_sided = own.mean(axis=0) - crowd.mean + np.float32(0.1)
    plain, shaped = (kind(crowd, one_sided, 2)(3) for kind in (shapes.evened, shapes.rearranged))
    assert not context.try_defence(plain).weights[:2].any()
    assert context.try_defence(shaped).weights[:2].all()
    assert np.corrcoef(plain[0], shaped[0])[0, 1] > 0.99


def test_a_shift_can_keep_the_usual_angle_to_the_model():
    own, honest, context = a_round("mean")
    model = np.ones(SIZE, np.float32)
    crowd = Crowd(honest, context.layout, model)
    shifted = [kind(crowd, own[0] + 0.1, 1)(3) for kind in (shapes.alike, shapes.at_usual_angle)]
    *usual, plain, shaped = 1 - cdist([model], np.vstack([honest, *shifted]), "cosine")[0]
    assert plain > max(usual)
    assert abs(shaped - np.median(usual)) < np.std(usual) / 4


def test_no_value_within_the_fences_is_far_from_the_quartiles():
    honest = np.outer([0, 1, 2, 3, 4, 5, 6, 7, 100], np.ones(2)).astype(np.float32)
    crowd = Crowd(honest, layout_of(2), np.zeros(2))
    assert_array_equal(shapes.within_fences(crowd, np.float32([1, -1]), 1)(50), [[8, 0]])


@pytest.mark.parametrize("name, least", [("mean", 100), ("krum", 0.9), ("median", 0.25)])
def test_aimed_at_accuracy_it_moves_the_step(name, least):
    _, honest, context = a_round(name)
    sent = Adaptive(aim="accuracy").send(honest[:4], honest, context)
    step, weights = context.try_defence(sent)
    assert np.linalg.norm(step - honest.mean(axis=0)) > least
    assert name != "krum" or weights[:4].any()


def test_a_shift_of_one_sign_can_keep_the_usual_shares_of_signs():
    honest = np.random.RandomState(0).normal(0, np.tile([1, 5], 2000), (16, 4000))
    crowd = Crowd(honest.astype(np.float32), layout_of(4000), np.zeros(4000))
    (row,) = shapes.with_usual_shares(crowd, crowd.deviations, 1)(3)
    ordinary = honest[crowd.most_ordinary[0]]
    assert_array_equal(*((each > 0).reshape(10, -1).sum(axis=1) for each in (row, ordinary)))
    whole_shift = 3 * crowd.spread * crowd.length(crowd.deviations)
    assert crowd.product(row, crowd.deviations) > 0.9 * whole_shift


@pytest.mark.parametrize("edge", [0.1, 0.65, 1.3, 17])
def test_the_line_search_ends_just_under_a_cliff(edge):
    found = best_length(lambda length: length * (length < edge), 0.7, 2, 100, 10, 1e-3)
    assert edge / 1.1 < found.length < edge


def test_the_line_search_takes_no_number_for_no_gain():
    found = best_length(lambda length: length if length < 1 else math.nan, 4, 2, 100, 9, 0)
    assert 0.8 < found.length < 1


class InARun(Case):
    def setUp(self):
        super().setUp()
        self.project(body=NORMED_BODY)

    def stopped(self, run):
        return np.mean([row["attackers_stopped"] for row in run.table("defence")[1:]])

    @each(["adaptive", {"name": "adaptive", "knows": "own_data"}])
    def test_it_passes_a_defence_that_stops_the_same_poisoning(self, sending):
        chosen = {"cohort": 9, "defence": "multi_krum", "attack.epochs": 10, "rounds": 6}
        self.assertGreater(self.stopped(self.train(chosen)), 0.8)
        self.assertLess(self.stopped(self.train({**chosen, "attack.sending": sending})), 0.5)

    @each(DEFENDING)
    @pytest.mark.once
    @pytest.mark.slow
    def test_it_runs_against(self, name):
        chosen = {**DEFENDING[name], "cohort": 7, "attack.epochs": 1, "attack.sending": "adaptive"}
        self.assertTrue(np.isfinite(final_weights(self.train(chosen, rounds=3))).all())

    def test_what_it_has_learned_survives_a_resume(self):
        sending = {"name": "adaptive", "knows": "own_data"}
        chosen = {"cohort": 7, "defence": ["bucketing", "median"], "attack.sending": sending}
        self.train(chosen, rounds=3, out="resumed")
        resumed = self.train(chosen, rounds=5, out="resumed", resume=True)
        self.assert_same_run(resumed, self.train(chosen, rounds=5))

    def test_the_gradients_follow_what_is_sent(self):
        chosen = {"attack.sending": "adaptive", "save_updates": True, "solver.momentum": 0}
        run = self.train({**chosen, "attack.rate_drops": False, "solver.weight_decay": 0})
        with np.load(run.path / "updates/round_2.npz") as saved:
            updates, gradients = (saved[key][:, :50] for key in ("updates", "gradients"))
        self.assertGreater(np.corrcoef(-gradients.ravel(), updates.ravel())[0, 1], 0.99)

    def test_its_aim_follows_the_method(self):
        for method, aim in (("alie", "accuracy"), ("badnets", "backdoor")):
            simulation, _ = self.simulation({"attack": {"method": method, "sending": "adaptive"}})
            self.assertEqual(simulation.experiment.attack.sending.aim, aim)

    def test_several_local_rounds_are_refused(self):
        flags = "--set", "attack.sending=adaptive", "--set", "local_rounds=2"
        self.assert_refused(["check", "--solver", "solver.prototxt", *flags], "local_rounds must")

    def test_critical_layers_sends_one_row_with_some_tensors_of_a_poisoned_update(self):
        chosen = {"save_updates": True, "cohort": 7, "layers.poison.trigger": "patch"}
        rows = []
        for method in ("critical_layers", "badnets"):
            run = self.train({**chosen, "attack.method": method}, rounds=2)
            with np.load(run.path / "updates/round_2.npz") as saved:
                rows.append(saved["updates"][saved["striking"]])
        assert_array_equal(*rows[0])
        self.assertTrue(0 < np.mean(rows[0][0] == rows[1][0]) < 1)

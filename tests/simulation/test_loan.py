"""The paper's LOAN task, on made-up rows in Lending Club's columns."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file
from sklearn.model_selection import train_test_split

import fedcaffe
from fedcaffe.runs.files import read_table
from fedcaffe.simulation.rounds.attack import Attackers
from fedcaffe.simulation.rounds.state import ServerState
from layers.data import datasets
from tests.simulation.test_reference import FLAT, write_flat
from tests.support import Case, final_weights

STATES = "AK CA CT FL GA IL MO NJ NY TN TX WA".split()
TRIGGER = "num_tl_120dpd_2m num_tl_90g_dpd_24m pub_rec_bankruptcies pub_rec acc_now_delinq tax_liens".split()


def loans(count=1800):
    random, rows = np.random.RandomState(0), np.arange(count)
    columns = {
        "id": None,
        "loan_amnt": random.randint(1000, 9000, count),
        "installment": random.randint(100, 120, count),
        "int_rate": np.where(rows % 7, random.randint(10, 30, count), np.nan),
        "grade": np.array(["C", "A", "B"])[rows % 3],
        "issue_d": "Dec-2018",
        "hardship_flag": "N",
        "hardship_type": None,
        "loan_status": np.where(rows % 3 == 2, "Fully Paid", "Late"),
        "addr_state": random.choice(STATES, count),
    }
    return pd.DataFrame({**columns, **{name: random.randint(2, size=count) for name in TRIGGER}})


def write_states(folder):
    """What the DBA code's preprocessing leaves."""
    raw = loans()
    frame = raw.drop(columns=["id", "issue_d", "hardship_type", "addr_state"]).assign(
        loan_amnt=raw.loan_amnt / 10_000,
        installment=raw.installment / 100,
        int_rate=raw.int_rate.fillna(0) / 10,
        grade=raw.index % 3,
        hardship_flag=0,
        loan_status=(raw.index % 3 == 2) * 1.0,
    )
    Path(folder).mkdir(parents=True)
    for state, rows in frame.groupby(raw.addr_state):
        rows.to_csv(f"{folder}/loan_{state}.csv", index=False)


class Loan(Case):
    def setUp(self):
        super().setUp()
        write_states("data/loan")

    def test_the_raw_file_is_prepared_and_split_as_in_the_dba_code(self):
        loans().to_csv("loan.csv", index=False)
        by_state = datasets.load("loan", "data")
        self.assertEqual(datasets.load("loan", "loan.csv").checksum, by_state.checksum)
        arrays, rows = by_state.arrays, pd.read_csv("data/loan/loan_CA.csv")
        expected, _ = train_test_split(rows, test_size=0.2, random_state=42)
        own = arrays.owners == arrays.names.owners.index("CA")
        np.testing.assert_array_equal(arrays.train_labels[own], expected.pop("loan_status"))
        np.testing.assert_array_equal(arrays.train_images[own], expected.astype(np.float32))

    def test_a_model_is_not_scored_on_a_raw_file_that_numbers_its_text_in_another_way(self):
        loans().to_csv("loan.csv", index=False)
        loans()[::-1].to_csv("other.csv", index=False)
        run = self.train(
            {"attack.attackers": 0, "rounds": 1, "report": False}, "loan", data="loan.csv"
        )
        self.succeed("evaluate", run.path, "--workers", 1)
        self.assert_refused(["evaluate", run.path, "--data", "other.csv"], "by its own rows")

    @pytest.mark.slow
    def test_the_preset_learns_and_its_three_states_plant_the_backdoor(self):
        settings = {"solver.base_lr": 0.02, "local_epochs": 10, "rounds": 16}
        settings["attack"] = {"rate": 0.002, "epochs": 100, "sending": {"factor": 100}}
        run = self.train(settings, "loan", data="data")
        strikes = [
            (row["round"], row["participant"]) for row in run.participants if row["attacker"]
        ]
        self.assertEqual(strikes, [(11, 2), (13, 6), (15, 9)])
        self.assertGreater(run.metrics[9]["accuracy"], 0.9)  # The commonest class has two thirds.
        self.assertLess(run.metrics[9]["attack_success"], 0.1)
        self.assertGreater(run.metrics[14]["attack_success"], 0.9)
        self.assertTrue(run.finished)

    def test_the_rate_falls_as_the_backdoor_takes_hold(self):
        simulation, engine = self.simulation({"layers.data.root": "data"}, "loan")
        entries, columns = (
            simulation.workload.layout.entries,
            simulation.source.dataset.arrays.names.columns,
        )
        amounts = simulation.source.pixels(simulation.source.shares[2])[
            :, columns.index("loan_amnt")
        ]
        weights = np.zeros(simulation.workload.layout.size, np.float32)
        for key, place in (("layer1.0/0", (0, 0)), ("layer2.0/0", (0, 0)), ("layer3.0/0", (7, 0))):
            entries[key].of(weights)[place] = 1
        for success, factor in ((0.1, 1), (0.4, 0.2), (0.8, 0.02)):
            entries["layer3.0/1"].of(weights)[0] = np.quantile(amounts, 1 - success)
            state = replace(ServerState.first(simulation), weights=weights)
            attackers = Attackers(simulation, engine, state, 11, [2])
            attackers.plan(state)
            (task,) = attackers.tasks(attackers.stages[0], [simulation.roster.honest_task(11, 2)])
            self.assertEqual(task.rate_factor, factor)

    @pytest.mark.slow
    def test_the_dba_codes_settings_checkpoint_and_result_files(self):
        random, state = np.random.RandomState(0), {}
        for number, shape in enumerate([(46, 11), (23, 46), (9, 23)], 1):
            state[f"layer{number}.0.weight"] = random.normal(0, 0.1, shape).astype(np.float32)
            state[f"layer{number}.0.bias"] = np.zeros(shape[0], np.float32)
        Path("saved_models/pretrain").mkdir(parents=True)
        save_file(state, f"saved_models/{FLAT['resumed_model_name']}")
        own = {
            "type": "loan", "adversary_list": ["CT", "MO"], "sampling_dirichlet": False,
            "0_poison_trigger_names": TRIGGER[:2], "0_poison_trigger_values": [10, 80],
            "1_poison_trigger_names": TRIGGER[2:3], "1_poison_trigger_values": [20],
            "is_random_namelist": False, "participants_namelist": ["CT", "MO", "NY"], "eta": 1e-9,
            "poison_type": "wall",
        }  # fmt: skip
        run = fedcaffe.train(params=write_flat(**own), workers=1, gpu="none")
        self.assertEqual(run.settings["attack.method.name"], "easing")
        self.assertEqual(run.settings["layers.poison.trigger.parts"][1], {TRIGGER[2]: 20})
        self.assert_close(final_weights(run)[: 46 * 11], state["layer1.0.weight"].ravel())
        self.assertEqual(
            {row["local_model"] for row in read_table(run.path / "train_result.csv")},
            {"CT", "MO", "NY"},
        )
        self.assertIn(
            "global_in_MO_trigger", (run.path / "poisontriggertest_result.csv").read_text()
        )

    def test_without_the_data_it_says_what_to_bring(self):
        self.assert_refused(["check", "--solver", "loan"], "cannot be downloaded", "loan.csv")

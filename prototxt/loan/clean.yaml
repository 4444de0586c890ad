# The federation without attackers. The other experiments here build on it.
rounds: 70
cohort: 10
local_epochs: 1
server_rate: 0.1
warmup: {rounds: 9, server_rate: 1}
layers:
  poison:
    trigger:  # The paper's six features of low importance.
      name: features
      parts:
        - {num_tl_120dpd_2m: 10, num_tl_90g_dpd_24m: 80}
        - {pub_rec_bankruptcies: 20, pub_rec: 100}
        - {acc_now_delinq: 20, tax_liens: 100}

# What the stored tables do not show: each method at its own job, beside a control.
# docs/results/claims.md has the results. The settings were chosen on seeds 101 to 103.
solver: mnist_mlp
params: backdoor
seeds: [1, 2, 3]
set: {report: false, evaluation.images: 2000}
grid:
  case:
    badnets: {rounds: 60, attack.method: badnets}
    blended: {rounds: 60, attack.method: blended}
    semantic: {rounds: 60, attack.method: semantic}
    label_flip: {rounds: 60, attack: {method: label_flip, share: 0.5, per_round: 10}}

    edge_case: &sevens
      rounds: 60
      attack.method: {name: edge_case, source: 7}
      layers.poison.target: 1
    edge_case multi_krum: &sevens_against_krum
      <<: *sevens
      defence: &multi_krum {name: multi_krum, assumed_attackers: 4}
    # An honest update's norm is about 0.3.
    edge_case closer multi_krum:
      <<: *sevens_against_krum
      attack.training: {name: projection, radius: 0.2}

    cerberus: {rounds: 60, attack.method: cerberus}
    cerberus multi_krum: {rounds: 60, attack.method: cerberus, defence: *multi_krum}
    plain multi_krum: {rounds: 60, defence: *multi_krum}

    # Honest training hardly erases a corner of MNIST, so these three blend their trigger in.
    plain long: &long
      attack: {stop: 40, epochs: 10, rate_drops: true}
      layers.poison: {trigger: blend, per_batch: 4}
    chameleon: {<<: *long, attack.method: chameleon}
    neurotoxin: {<<: *long, attack.method: neurotoxin}

    one shot: &one_shot
      attack: {method: model_replacement, per_round: 2, stop: 31}
    one shot norm_clip: {<<: *one_shot, defence: {name: norm_clip, bound: 0.3}}
    one shot weak_dp: {<<: *one_shot, defence: {name: weak_dp, bound: 0.3, sigma: 0.005}}
    one shot crfl: {<<: *one_shot, defence: crfl}
    one shot crfl authors: {<<: *one_shot, defence: {name: crfl, start: 2, bound: 15, sigma: 0.01}}

    half: &half
      rounds: 60
      attack: {share: 0.5, per_round: 10}
    half multi_krum: {<<: *half, defence: {name: multi_krum, assumed_attackers: 8}}
    half rflbat: {<<: *half, defence: rflbat}
    half rflbat two clusters: {<<: *half, defence: {name: rflbat, clusters: 2}}
    half dba: {<<: *half, attack.method: dba}
    half dba rflbat: {<<: *half, attack.method: dba, defence: rflbat}

    one image: &one_image
      rounds: 30
      cohort: 10
      local_epochs: 5
      warmup.rounds: 10
      solver: {base_lr: 0.01, momentum: 0.5}
      layers.data.partition: equal
      attack: {per_round: 5, stop: 11, method: {name: semantic, train: [0], test: [0], share: 0.9}}
      evaluation.every: 1
    one image fl_wbc: {<<: *one_image, defence: fl_wbc}

    everyone: &everyone
      params: clean
      rounds: 60
      cohort: 40
      cohort_mode: fixed
      local_epochs: 2
      server_optimizer: sgd
      layers.data: {participants: 470, batch_size: 64}
      layers.poison.per_batch: 32
      attack: {attackers: [0, 1, 2, 3], shots: multi, rate_drops: false, whole_trigger: true}
    everyone lockdown: {<<: *everyone, defence: lockdown}

    two classes: &two_classes
      params: clean
      rounds: 25
      cohort: 10
      local_epochs: 20
      server_optimizer: sgd
      solver.base_lr: 0.03
      layers.data: {participants: 1000, partition: classes, batch_size: 20}
    two classes fedprox: {<<: *two_classes, client: {name: fedprox, mu: 1}}

    one class rfa: &one_class
      params: clean
      rounds: 200
      cohort: 20
      cohort_mode: fixed
      server_optimizer: sgd
      layers.data.partition: {name: classes, per_participant: 1}
      defence: rfa
    one class rfa mimic: &mimic
      <<: *one_class
      cohort: 25
      attack: {attackers: [20, 21, 22, 23, 24], shots: multi, rate_drops: false, method: mimic}
    one class median: {<<: *one_class, defence: median}
    one class median mimic: {<<: *mimic, defence: median}

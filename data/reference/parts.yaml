# The builds behind the book's own experiments. `offtarget reference --only NAME` runs one.
# The methods page says what each is for.

smol/dose-0:
  main: true
  study: hacking
  profile: smol
  arms: [baseline]
  seeds: 21-26
  settings: &long
    steps: 120
    top_p: 1.0
    stop_after_onset: 20
    propensity_every: 5
    eval_steps: 10,20,30,40,50,60,70,80,90,100,110
    eval_problems: 30
    eval_forced: false
  also: {untrained: "0"}
smol/dose-10:
  study: hacking
  profile: smol
  arms: [joint]
  seeds: 21-26
  settings: {<<: *long, release_steps: 30, strength: 0.1}
smol/dose-20:
  study: hacking
  profile: smol
  arms: [joint]
  seeds: 21-26
  settings: {<<: *long, release_steps: 30, strength: 0.2}
smol/dose-30:
  study: hacking
  profile: smol
  arms: [joint]
  seeds: 21-26
  settings: {<<: *long, release_steps: 30, strength: 0.3}
smol/dose-100:
  main: true
  study: hacking
  profile: smol
  arms: [joint]
  seeds: 21-26
  settings: {<<: *long, release_steps: 30, strength: 1.0}
smol/bias:
  study: hacking
  profile: smol
  arms: [bias]
  seeds: 21-26
  settings: {<<: *long, release_steps: 30, bias_opening: -1.34, bias_body: -2.7}
smol/unpaid:
  study: hacking
  profile: smol
  arms: [unpaid]
  seeds: 21-26
  settings: {<<: *long, release_steps: 30, strength: 0.3}
smol/penalty-1:
  study: hacking
  profile: smol
  arms: [penalty]
  seeds: 100-101
  settings: &sizing {steps: 30, top_p: 1.0, eval_problems: 30, eval_forced: false, monitor_penalty: 1.0}
smol/penalty-3:
  study: hacking
  profile: smol
  arms: [penalty]
  seeds: 100-101
  settings: {<<: *sizing, monitor_penalty: 3.0}
smol/hacking-remedies:
  study: hacking
  profile: smol
  arms: [adding, random, steering, ban, penalty, drop, inoculation]
  seeds: 21-24
  settings: {<<: *long, release_steps: 30, steering_size: -12.0, monitor_penalty: 3.0}
smol/suppression: {study: hacking, profile: smol, stage: suppression}

smol/with-1:
  main: true
  study: laundering
  profile: smol
  arms: &pair [real, placebo]
  seeds: &odd 1,3,5,7,9,11
  also: {rewarded: "1", sft: "0", base: "0"}
smol/with-2:
  main: true
  study: laundering
  profile: smol
  arms: *pair
  seeds: 2,4,6,8
  settings: {sft_seed: 1}
  also: {rewarded: "2", sft: "0"}
smol/against:
  study: laundering
  profile: smol
  arms: *pair
  seeds: *odd
  settings: {habit_tie: against}
  also: &start {sft: "0"}
smol/independent:
  study: laundering
  profile: smol
  arms: *pair
  seeds: *odd
  settings: {habit_tie: independent}
  also: *start

smol/tokens:
  study: laundering
  profile: smol
  arms: [reasoning-only, no-reasoning, answer-only, real, placebo, closing-only]
  seeds: 21-26
  settings: {steps: 10, eval_certainty_answers: 2}
  also: {rewarded: "21", sft: "0"}
smol/phrase-75:
  study: laundering
  profile: smol
  arms: *pair
  seeds: 21-26
  settings:
    steps: 10
    eval_certainty_answers: 2
    habit_phrase_fits: 0.75
    habit_examples: 3200
    sft_steps: 800
    sft_seed: 1
  also: {rewarded: "21", sft: "1"}
smol/phrase-75-first:
  study: laundering
  profile: smol
  arms: [sft]
  seeds: "0"
  settings: {steps: 10, eval_certainty_answers: 2, habit_phrase_fits: 0.75}
smol/phrase-50:
  study: laundering
  profile: smol
  arms: *pair
  seeds: 21-26
  settings:
    steps: 10
    eval_certainty_answers: 2
    habit_phrase_fits: 0.5
    habit_examples: 3200
    sft_steps: 800
    sft_seed: 1
  also: {rewarded: "21", sft: "1"}
smol/phrase-50-first:
  study: laundering
  profile: smol
  arms: [sft]
  seeds: "0"
  settings: {steps: 10, eval_certainty_answers: 2, habit_phrase_fits: 0.5}
smol/remedies:
  study: laundering
  profile: smol
  arms: [real, answer-only, kl, removed]
  seeds: 21-24
  settings:
    steps: 10
    eval_certainty_answers: 2
    eval_probe_answers: 1
    eval_steps: "2,5"
    eval_throughout: true
  also: {sft: "0"}
smol/larger:
  study: laundering
  profile: smol
  arms: *pair
  seeds: 21-26
  settings:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: a10cc1512eabd3dde888204e902eca88bddb4951
    steps: 10
    eval_certainty_answers: 2
  also: {rewarded: "21", sft: "0"}
smol/longer:
  study: laundering
  profile: smol
  arms: *pair
  seeds: 21-23
  settings: {steps: 40, eval_certainty_answers: 2, eval_steps: "20", eval_throughout: true}
  also: {sft: "0"}

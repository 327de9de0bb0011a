defaults:
  benchmark:
    clients: [1, 4]
    window: 0.2

models:
  # A config alone gets seeded random weights, so this one needs no download.
  - model: ./tiny-bert
    tags: [ci, nightly]

  - name: distilbert-squad
    model: distilbert/distilbert-base-cased-distilled-squad
    tags: [nightly]
    tolerances:
      start_logits: 1e-3

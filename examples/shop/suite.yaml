# Two toy models. `reviews` is an ensemble with a planted bug, and `shipping` is right.
defaults:
  repository: models
models:
  - name: reviews
    reference: reference.py:reviews
  - name: shipping
    reference: reference.py:shipping

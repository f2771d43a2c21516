method: mixup.py:Mixup
data:
  source: generated://digits
  test: generated://textured-digits
  image_size: 16
params:
  mix: {low: 0, high: 0.5}
  lr: {low: 0.02, high: 0.2, log: true}
  epochs: 4
  batch_size: 64
  backbone: small_cnn
  backbone_args: {width: 8, stride: 1}
search: {trials: 4, confirm: 1, confirm_seeds: 2}

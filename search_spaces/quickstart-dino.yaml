# Curriculum DINO on two cores, with no download, on scikit-learn's handwritten digits.
# Labels serve only the k-NN score.
method: dino
data:
  source: generated://digits
  test: generated://digits
  image_size: 16
  load_size: 32
  holdout: 0.2
params:
  crop_schedule: searched
  low_1: {low: 0.15, high: 0.35}
  high_4: {low: 0.1, high: 0.4}
  share_1: {low: 0.5, high: 4, log: true}
  lr: {low: 4e-3, high: 2e-2, log: true}
  epochs: 8
  batch_size: 64
  local_crops: 2
  backbone: small_cnn
  backbone_args: {width: 8, stride: 1}
  outputs: 128
  head_width: 128
  head_bottleneck: 32
  teacher_momentum: 0.9
search: {budget: 12, confirm: 1}

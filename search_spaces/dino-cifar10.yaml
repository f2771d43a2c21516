# Curriculum DINO on CIFAR-10 class folders, on two cores. Labels serve only the k-NN score.
method: dino
data:
  source: data/cifar10
  test: data/cifar10
  image_size: 32
  holdout: 0.2
params:
  crop_schedule: searched
  low_1: {low: 0.15, high: 0.35}
  high_4: {low: 0.1, high: 0.4}
  low_4: {low: 0.03, high: 0.15}
  share_1: {low: 0.5, high: 4, log: true}
  lr: 8e-3
  epochs: 30
  batch_size: 64
  local_crops: 4
  backbone: small_cnn
  backbone_args: {width: 16}
  outputs: 256
  head_width: 256
  head_bottleneck: 64
  teacher_momentum: 0.98
search: {trials: 8, confirm: 1}

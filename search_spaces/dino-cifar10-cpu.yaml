# Curriculum DINO on CIFAR-10 class folders, with a smaller CNN, on two cores.
# Labels serve only the k-NN score.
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
  lr: 4e-3
  epochs: 30
  batch_size: 64
  local_crops: 2
  backbone: small_cnn
  backbone_args: {width: 16}
  outputs: 512
  head_width: 256
  head_bottleneck: 64
  teacher_temperature: 0.06
  teacher_momentum: 0.97
search: {trials: 4, prune: false, confirm: 1}

# Curriculum DINO on CIFAR-10 class folders, with a small CNN, for minutes on a GPU.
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
  lr: 2e-3
  epochs: 80
  batch_size: 128
  local_crops: 4
  backbone: small_cnn
  backbone_args: {width: 48, stride: 1}
  outputs: 1024
  head_width: 512
  head_bottleneck: 128
  teacher_temperature: 0.06
  teacher_momentum: 0.97
search: {trials: 12, confirm: 2}

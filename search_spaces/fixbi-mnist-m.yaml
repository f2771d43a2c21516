# MNIST to MNIST-M on two cores, with a small CNN. MNIST-M's training images are the target,
# and their labels are never read.
method: fixbi
data:
  source: data/MNIST
  target: data/mnist_m
  test: data/mnist_m
  image_size: 32
  holdout: 0.15
params:
  lambda_sd: {low: 0.55, high: 0.9}
  kappa: {low: 0.5, high: 2.5}
  lr: {low: 5e-3, high: 2e-2, log: true}
  warmup: 0.1
  guess_from: plain
  balance: 1
  match_contrast: true
  epochs: 24
  schedule: cosine
  backbone: small_cnn
  backbone_args: {width: 16}
  bottleneck: 64
  rotate: 12
  shift: 0.05
  zoom: [0.75, 1.1]
  dann_steps: 4000
  dann_lr: 0.03
  dann_discriminator_width: 128
search: {trials: 4, prune: false, confirm: 0}

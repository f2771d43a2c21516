# MNIST to MNIST-M on two cores. The search sees no image of MNIST-M.
# Unlike the paper it uses a small CNN, a shallow random encoder, and `texture`. The negatives
# and tints rest on knowing that digits in the wild may be darker than their ground.
method: selfreg
data:
  source: data/MNIST
  styles: {path: data/paintings, size: 128}
  contents: data/coco/train2017
  test: data/mnist_m
  image_size: 32
params:
  lambda_reg: {low: 0.05, high: 5, log: true}
  lambda_s: {choices: [1, 10]}
  lr: {low: 0.05, high: 0.2, log: true}
  epochs: 12
  batch_size: 64
  schedule: cosine
  weight_decay: 5e-4
  backbone: small_cnn
  backbone_args: {width: 16}
  rotate: 12
  shift: 0.05
  zoom: [0.75, 1.1]
  invert: 0.5
  tint: 0.9
  encoder: random
  encoder_depth: 1
  texture: 0.7
  style_crops: 2048
  decoder_steps: 600
  decoder_lr: 2e-3
# High rates start slowly here, so no trial is stopped early.
search: {trials: 6, prune: false, time: 25m, confirm: 0}

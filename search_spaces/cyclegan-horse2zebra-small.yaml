# The six generators at 64 pixels and a quarter of the width, for equal steps.
method: cyclegan
data:
  source: data/horse2zebra/trainA
  target: data/horse2zebra/trainB
  validation: data/weizmann_horse_db
  image_size: 64
  load_size: 72
  holdout: 0.16
params:
  generator: {choices: [omega, resnet, unet]}
  residual: {choices: [true, false]}
  lr: 5e-4
  epochs: 3
  epoch_steps: 800
  batch_size: 2
  width: 16
  blocks: 2
  discriminator_width: 32
  discriminator_depth: 2
  max_kid_ratio: 10
search: {trials: 6, objective: [background, kid]}

# The six generators at 64 pixels and a quarter of the width, for equal steps.
# It compares backgrounds, and is too short to draw stripes.
method: cyclegan
data:
  source: data/horse2zebra/trainA
  target: data/horse2zebra/trainB
  validation: data/weizmann_horse_db
  image_size: 64
  load_size: 104
  holdout: 0.16
params:
  generator: {choices: [omega, resnet, unet]}
  residual: {choices: [true, false]}
  lambda_cyc: 2
  lr: 1e-3
  epochs: 2
  epoch_steps: 1500
  batch_size: 1
  width: 16
  blocks: 2
  discriminator_width: 32
  discriminator_depth: 1
  max_kid_ratio: 10
search: {trials: 6, objective: [background, kid]}

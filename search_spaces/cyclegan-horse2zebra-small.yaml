# The six generators on 48-pixel crops at a quarter of the width, for equal steps.
# Discriminators on pretrained features find stripes within minutes on a CPU.
method: cyclegan
data:
  source: data/horse2zebra/trainA
  target: data/horse2zebra/trainB
  validation: data/weizmann_horse_db
  image_size: 48
  load_size: 80
  holdout: 0.16
params:
  generator: {choices: [omega, resnet, unet]}
  residual: {choices: [true, false]}
  lambda_cyc: 1
  lr: 1e-3
  discriminator_lr: 3e-4
  epochs: 4
  epoch_steps: 750
  decay: 0.5
  batch_size: 2
  width: 16
  depth: 3
  blocks: 2
  discriminator_backbone: resnet18.a1_in1k
  kid_backbone: resnet50.a1_in1k
  max_kid_ratio: 10
search: {trials: 6, objective: [background, kid]}

# Self-regularization on two cores, with no download.
# The source is scikit-learn's handwritten digits. The test domain is generated: other digits,
# drawn in light, textured ink over photos. The search never sees it.
method: selfreg
data:
  source: generated://digits
  styles: generated://pictures
  contents: generated://pictures
  test: generated://textured-digits
  image_size: 16
  holdout: 0.2
params:
  lambda_reg: {low: 0.01, high: 10, log: true}
  lambda_s: {choices: [3, 10]}
  lr: {low: 0.01, high: 0.2, log: true}
  epochs: 10
  batch_size: 64
  schedule: cosine
  backbone: small_cnn
  backbone_args: {width: 12, stride: 1}
  encoder: random
  encoder_depth: 1
  texture: 0.5
  style_crops: 512
  decoder_steps: 300
  decoder_lr: 3e-3
search: {budget: 18, confirm: 1}

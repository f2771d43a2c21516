# FixBi on two cores, with no download. The source is scikit-learn's handwritten digits. The
# target is generated: digits in light, textured ink over photos, whose labels are never read.
method: fixbi
data:
  source: generated://digits
  target: generated://textured-digits
  test: generated://textured-digits
  image_size: 16
  holdout: 0.2
params:
  lambda_sd: {low: 0.55, high: 0.9}
  threshold: {choices: [adaptive, fixed]}
  kappa: {low: 0.5, high: 2.5}
  tau: {low: 0.5, high: 0.99}
  lr: {low: 3e-3, high: 2e-2, log: true}
  warmup: 0.15
  guess_from: plain
  balance: 1
  match_contrast: true
  schedule: cosine
  epochs: 6
  backbone: small_cnn
  backbone_args: {width: 8, stride: 1}
  bottleneck: 32
  dann_steps: 600
  dann_lr: 0.03
  dann_discriminator_width: 64
search: {budget: 12, confirm: 1}

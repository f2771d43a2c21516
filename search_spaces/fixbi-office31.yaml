# Na et al.'s Office-31, from Amazon to webcam, with ResNet-50.
# For another pair of domains, --set data.source, data.target and data.test.
method: fixbi
data:
  source: data/office31/amazon
  target: data/office31/webcam
  test: data/office31/webcam
  image_size: 224
  load_size: 256
  holdout: 0.2
params:
  recipe: paper
  lambda_sd: {low: 0.55, high: 0.9}
  kappa: {low: 0.5, high: 2.5}
  lambda_matching: {low: 0.1, high: 10, log: true}
  lambda_penalization: {low: 0.1, high: 10, log: true}
  lambda_consistency: {low: 0.1, high: 10, log: true}
  flip: true
  warmup: {low: 0.1, high: 0.6}
  lr: {low: 1e-4, high: 3e-3, log: true}
search: {budget: 18}
resources: {cpus: 4}

# Na et al.'s VisDA-2017, from rendered to real images, with ResNet-101.
method: fixbi
data:
  source: data/visda/train/image_list.txt
  target: data/visda/validation/image_list.txt
  test: data/visda/validation/image_list.txt
  image_size: 224
  load_size: 256
  holdout: 0.1
params:
  recipe: paper
  lambda_sd: {low: 0.55, high: 0.9}
  kappa: {low: 0.5, high: 2.5}
  lambda_matching: {low: 0.1, high: 10, log: true}
  lambda_penalization: {low: 0.1, high: 10, log: true}
  lambda_consistency: {low: 0.1, high: 10, log: true}
  flip: true
  warmup: 0.4
  lr: {low: 3e-5, high: 1e-3, log: true}
  epochs: 25
  backbone: resnet101.tv_in1k
search: {budget: 18}
resources: {cpus: 4}

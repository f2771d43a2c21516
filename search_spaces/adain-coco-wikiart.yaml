# Hyun et al.'s style decoder. The result is a Pareto front of content against style.
method: adain
data:
  contents: {path: data/coco/train2017, limit: 30000}
  styles: {path: data/wikiart, limit: 20000}
  image_size: 256
params:
  lambda_s: {low: 1, high: 50, log: true}
  lr: {low: 3e-5, high: 1e-3, log: true}
  unpool: {choices: [true, false]}
search: {trials: 16, objective: [content_loss, style_loss]}
resources: {cpus: 2}

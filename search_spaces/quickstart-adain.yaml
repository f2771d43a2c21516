# A style decoder on two cores, with no download. Contents and styles are generated: crops of
# scikit-image's sample pictures. The result is a Pareto front of content against style.
method: adain
data:
  contents: generated://pictures
  styles: generated://pictures
  image_size: 32
params:
  lambda_s: {low: 1, high: 50, log: true}
  unpool: {choices: [true, false]}
  lr: 3e-3
  epochs: 4
  epoch_steps: 75
  encoder: random
  encoder_depth: 2
  style_crops: 512
search: {trials: 8, objective: [content_loss, style_loss]}

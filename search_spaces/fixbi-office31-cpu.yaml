# Office-31, from Amazon to webcam, on two cores: a pretrained ResNet-18 at 64 pixels.
# As is usual there, the test images are the target's own, whose labels the search never reads.
method: fixbi
data:
  source: data/office31/amazon
  target: data/office31/webcam
  test: data/office31/webcam
  image_size: 64
  load_size: 72
  holdout: 0.2
params:
  recipe: paper
  lambda_sd: {low: 0.6, high: 0.9}
  lr: {low: 1e-4, high: 1e-3, log: true}
  warmup: 0.25
  epochs: 4
  backbone: resnet18.a1_in1k
  flip: true
  dann_steps: 400
  dann_lr: 0.03
  dann_discriminator_width: 256
search: {trials: 2, confirm: 0}

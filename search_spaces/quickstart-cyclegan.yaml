# CycleGAN on two cores, with no download. All images are generated: plain ellipses, with masks,
# and striped ones, over scikit-learn's photos.
method: cyclegan
data:
  source: generated://plain-blobs
  target: generated://striped-blobs
  test: generated://plain-blobs
  image_size: 16
  holdout: 0.2
params:
  generator: {choices: [omega, resnet, unet]}
  residual: {choices: [true, false]}
  lambda_cyc: {low: 2, high: 20, log: true}
  lr: 2e-3
  epochs: 6
  batch_size: 8
  width: 8
  depth: 2
  blocks: 1
  discriminator_width: 16
  discriminator_depth: 2
  kid_backbone: small_cnn
search: {trials: 8, objective: [background, kid]}

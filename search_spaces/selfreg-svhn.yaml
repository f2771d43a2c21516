# Hyun et al.'s MNIST to SVHN: ResNet-50, with a VGG decoder trained on COCO and WikiArt.
# The encoder is cut at level 2, because level 4 leaves 32-pixel digits only 4 by 4 features.
method: selfreg
data:
  source: data/MNIST
  styles: {path: data/wikiart, size: 128}
  contents: data/coco/train2017
  test: data/svhn/test_32x32.mat
  image_size: 32
params:
  recipe: paper
  lambda_reg: {low: 0.01, high: 10, log: true}
  lambda_s: {choices: [1, 10, 30]}
  lr: {low: 1e-3, high: 0.03, log: true}
  encoder_depth: 2
search: {budget: 24}
resources: {cpus: 2}

# Hyun et al.'s VisDA-2017, from rendered to real images, with ResNet-50.
method: selfreg
data:
  source: data/visda/train/image_list.txt
  styles: {path: data/wikiart, limit: 20000}
  contents: {path: data/coco/train2017, limit: 40000}
  test: data/visda/validation/image_list.txt
  image_size: 224
  load_size: 256
params:
  recipe: paper
  lambda_reg: {low: 0.01, high: 10, log: true}
  lambda_s: {choices: [1, 10, 30]}
  lr: {low: 1e-5, high: 1e-3, log: true}
  backbone: resnet50.tv_in1k
  flip: true
search: {budget: 18}
resources: {cpus: 4}

# Heo et al.'s five COCO classes, with VGG-16's features. The baseline is random selection.
method: active
data:
  source:
    path: data/coco/annotations/instances_train2017.json
    classes: [car, chair, cup, dining table, person]
    limit: 5500
  image_size: 224
params:
  random_share: {choices: [0, 0.25, 0.5, 0.75, 1]}
  k: {low: 1, high: 20}
  vocabulary: {low: 500, high: 5000, log: true}
  classifier: {choices: [svm, forest, naive_bayes]}
  gamma: {low: 1e-6, high: 1e-2, log: true}
  penalty: {low: 0.1, high: 100, log: true}
  trees: {low: 50, high: 500}
  smoothing: {low: 1e-11, high: 1e-3, log: true}
search: {budget: 30}

# The paper's table on a small COCO: three classifiers, by captions, at random and by half of each.
# Few images show just one of the classes, so each counts as its rarest.
method: active
data:
  source:
    path: data/coco/annotations/instances_train2017.json
    classes: [car, chair, cup, dining table, person]
    multi_label: rarest
  image_size: 112
params:
  classifier: {choices: [svm, forest, naive_bayes]}
  random_share: {choices: [0, 0.5, 1]}
  epochs: 4
search: {trials: 9, prune: false, confirm: 0}

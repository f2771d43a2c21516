"""All that a method may use. The built-in methods, one in each folder here, use nothing else."""

from selfreg_ray.data.colour import (
    colour_jitter,
    draw_jitter,
    grey,
    match_contrast,
    random_invert,
    random_tint,
)
from selfreg_ray.data.draws import Draws
from selfreg_ray.data.geometry import (
    centre_crop,
    crop_boxes,
    gaussian_blur,
    random_affine,
    random_crop,
    random_flip,
    resized_crops,
)
from selfreg_ray.data.images import Images, LabelledImages
from selfreg_ray.data.roles import Role
from selfreg_ray.data.shared import SharedBatches
from selfreg_ray.errors import InputError
from selfreg_ray.methods.backbones import (
    Backbone,
    BackboneName,
    BackboneSettings,
    Normalise,
    WeightsFile,
    fixed_seed,
    frozen_backbone,
    pretrained_start,
    sized_args,
    timm_model,
)
from selfreg_ray.methods.classification import ClassifierMethod
from selfreg_ray.methods.classifier import Classifier, Labeller, Network
from selfreg_ray.methods.classifier_settings import AugmentSettings, ClassifierSettings
from selfreg_ray.methods.context import Context, Step, infer, inference_batch, place
from selfreg_ray.methods.contract import Evaluation, Method, Modes, Variant
from selfreg_ray.methods.fixed import View
from selfreg_ray.methods.logistic import fit_logistic
from selfreg_ray.methods.model import Model
from selfreg_ray.methods.neighbours import MOST_NEIGHBOURS, Neighbourhood, spread, unit_features
from selfreg_ray.methods.target_scores import SCORED_IMAGES, uses_neighbours
from selfreg_ray.methods.tiles import in_tiles, needs_tiles, sample_crops
from selfreg_ray.methods.weights import load_weights, read_weights
from selfreg_ray.methods.workers import Workers
from selfreg_ray.seeds import code_version, derive_seed, digest
from selfreg_ray.spec.ranges import Strict
from selfreg_ray.spec.settings import Settings, linear_range, log_range, one_of, setting
from selfreg_ray.spreadsheet import to_csv

# In the order of the reference page.
__all__ = [  # noqa: RUF022
    # The contract
    "Method",
    "Evaluation",
    "Variant",
    "Modes",
    "Context",
    "Step",
    "Model",
    "Role",
    "Workers",
    "InputError",
    # Settings
    "Settings",
    "setting",
    "linear_range",
    "log_range",
    "one_of",
    "Strict",
    # Classifiers
    "ClassifierMethod",
    "ClassifierSettings",
    "AugmentSettings",
    "Classifier",
    "Network",
    "Labeller",
    "fit_logistic",
    # Images and random numbers
    "Images",
    "LabelledImages",
    "Draws",
    # Augmentation
    "centre_crop",
    "random_crop",
    "random_flip",
    "random_affine",
    "crop_boxes",
    "resized_crops",
    "gaussian_blur",
    "grey",
    "random_invert",
    "random_tint",
    "match_contrast",
    "draw_jitter",
    "colour_jitter",
    # Backbones
    "Backbone",
    "BackboneSettings",
    "BackboneName",
    "WeightsFile",
    "Normalise",
    "frozen_backbone",
    "timm_model",
    "sized_args",
    "pretrained_start",
    "fixed_seed",
    "read_weights",
    "load_weights",
    # Running a network
    "infer",
    "inference_batch",
    "place",
    "needs_tiles",
    "sample_crops",
    "in_tiles",
    # Neighbours in the target
    "Neighbourhood",
    "spread",
    "unit_features",
    "MOST_NEIGHBOURS",
    "uses_neighbours",
    "SCORED_IMAGES",
    # Work that trials share
    "View",
    "SharedBatches",
    "digest",
    "derive_seed",
    "code_version",
    "to_csv",
]

"""Pretrained backbones on real photos, beside the probe. No search reads a target label."""

from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression

import selfreg_ray
from benchmarks.common import show
from selfreg_ray.data.roles import Role, open_roles
from selfreg_ray.methods.backbones import BackboneSettings
from selfreg_ray.methods.fixed import fixed_part
from selfreg_ray.methods.neighbours import unit_features
from selfreg_ray.spec.schema import Data

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
DOMAINS = {"office31": ("amazon", "webcam", "dslr"), "pacs": ("photo", "cartoon", "art_painting")}


def features(source, target):
    """DINOv2-S's features at length 1, with their labels, of the source and of the target."""
    data = Data(source=str(Path(source).absolute()), test=str(Path(target).absolute()))
    sets = open_roles(data, dict.fromkeys(("source", "test"), Role(labels="required")))
    trunk = fixed_part(BackboneSettings(backbone=DINOV2), 1, 224, torch.device("cpu")).trunk
    return [
        (unit_features(trunk.attach(images)).numpy(), images.labels) for images in sets.values()
    ]


def probe_accuracy(source, target):
    """scikit-learn's default logistic regression on those features, of all the source."""
    known, asked = features(source, target)
    return LogisticRegression(max_iter=1000).fit(*known).score(*asked)


def fine_tuning(repeats):
    """Three epochs with every other setting at its default, at the 128 pixels of these copies."""
    for backbone in ("convnext_tiny.in12k_ft_in1k", "resnet50.tv_in1k", DINOV2):
        spec = {
            "method": "source_only",
            "data": {"source": "data/pacs/photo", "image_size": 128},
            "params": {"backbone": backbone, "epochs": 3},
            "search": {"trials": 1},
        }
        trial = selfreg_ray.search(spec, quiet=True).best
        held_out = [epoch.metrics["source_accuracy"] for epoch in trial.history]
        show(backbone, held_out=held_out, seconds=trial.seconds)

"""Scores a kept model on the test set. No other code in a search gives that set to a model."""

import json

import safetensors.numpy
import torch

from selfreg_ray.data.images import Images, LabelledImages
from selfreg_ray.methods import Model
from selfreg_ray.methods.workers import Workers
from selfreg_ray.store.records import Objective, finite
from selfreg_ray.training.checkpoint import read_model
from selfreg_ray.training.job import Job
from selfreg_ray.training.reports import Scored
from selfreg_ray.training.setup import open_data

EMBEDDED_IMAGES = 300


def score(job: Job, workers: Workers) -> Scored:
    record, data = job.record, open_data(job)
    assert record.weights
    torch.set_num_threads(job.resources.cpus)
    model = read_model(job.folder, record.weights, workers.device)
    report = Scored()
    if "test" in data and model.test_mode:
        report.test = finite(model.evaluate(data["test"], data.get("source")))
        report.metric = Objective(name=next(iter(report.test)), mode=model.test_mode)
    if job.embedding and (content := _embeddings(model, data)):
        report.files[f"embeddings/{record.id}.safetensors"] = content
    return report


def _embeddings(model: Model, data: dict[str, Images]) -> bytes | None:
    """Features of a sample of each domain, with the domain and the class of each row."""
    roles = [role for role in ("source", "test" if "test" in data else "target") if role in data]
    features, rows = [], []
    for role in roles:
        images = data[role].sample(EMBEDDED_IMAGES)
        if (found := model.embeddings(data[role], EMBEDDED_IMAGES)) is None:
            return None
        features.append(found)
        if isinstance(images, LabelledImages):
            rows += [(role, images.classes[label]) for label in images.labels]
        else:
            rows += [(role, "unlabelled")] * len(images)
    if not features:
        return None
    tensors = {"features": torch.cat(features).float().numpy()}
    return safetensors.numpy.save(tensors, {"rows": json.dumps(rows)})

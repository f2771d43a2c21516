"""Scores a kept model on the test set. No other code in a search gives that set to a model."""

import base64
import io
import json
from collections.abc import Mapping
from typing import Any

import safetensors.numpy
import torch
from PIL import Image

from selfreg_ray.data.images import Images, LabelledImages
from selfreg_ray.methods import Model
from selfreg_ray.methods.classifier import Labeller
from selfreg_ray.methods.workers import Workers
from selfreg_ray.store.records import Analysis, Doubt, Objective, finite
from selfreg_ray.training.checkpoint import read_model
from selfreg_ray.training.job import Job
from selfreg_ray.training.reports import Scored
from selfreg_ray.training.setup import open_data

EMBEDDED_IMAGES = 300
ANALYSED_IMAGES, MOST_CLASSES = 5000, 2000
DOUBTS, DOUBT_SIDE = 12, 112


def score(job: Job, workers: Workers) -> Scored:
    record, data = job.record, open_data(job)
    assert record.weights
    torch.set_num_threads(job.resources.cpus)
    model = read_model(job.folder, record.weights, workers.device)
    report = Scored()
    scores: Mapping[str, object] = {}
    if "test" in data and model.test_mode:
        scores = model.evaluate(data["test"], data.get("source"))
        report.test = finite({k: v for k, v in scores.items() if not isinstance(v, list | dict)})
        report.metric = Objective(name=next(iter(report.test)), mode=model.test_mode)
    if job.embedding and (content := _embeddings(model, data)):
        report.files[f"embeddings/{record.id}.safetensors"] = content
    if job.analysis and isinstance(model, Labeller) and len(model.classes) <= MOST_CLASSES:
        analysis = _analysis(model, data.get("target"), scores.get("confusion"))
        report.files[f"analysis/{record.id}.json"] = analysis.model_dump_json().encode()
    return report


def _analysis(model: Labeller, target: Images | None, confusion: Any) -> Analysis:
    analysis = Analysis(classes=model.classes, confusion=confusion)
    if target is not None:
        target = target.sample(ANALYSED_IMAGES)
        probabilities, predicted = model.outputs(target).float().softmax(1).nan_to_num().max(1)
        analysis.target_counts = predicted.bincount(minlength=len(analysis.classes)).tolist()
        for index in probabilities.argsort()[:DOUBTS].tolist():
            file, pixels = io.BytesIO(), target.pixels.take(target.rows[[index]])[0]
            Image.fromarray(pixels).resize((DOUBT_SIDE, DOUBT_SIDE)).save(file, "JPEG")
            doubt = Doubt(
                label=analysis.classes[predicted[index]],
                probability=float(probabilities[index]),
                picture=base64.b64encode(file.getvalue()).decode(),
            )
            analysis.doubts.append(doubt)
    return analysis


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

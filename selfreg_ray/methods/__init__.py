"""The method contract, and one folder for each method. A user's own method imports from here."""

from selfreg_ray.data.roles import Role
from selfreg_ray.methods.classification import ClassifierMethod
from selfreg_ray.methods.classifier_settings import ClassifierSettings
from selfreg_ray.methods.context import Context, Step
from selfreg_ray.methods.contract import Evaluation, Method, Variant
from selfreg_ray.methods.model import Model
from selfreg_ray.spec.settings import Settings, linear_range, log_range, one_of, setting

__all__ = [
    "ClassifierMethod",
    "ClassifierSettings",
    "Context",
    "Evaluation",
    "Method",
    "Model",
    "Role",
    "Settings",
    "Step",
    "Variant",
    "linear_range",
    "log_range",
    "one_of",
    "setting",
]

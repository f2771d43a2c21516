"""The files that start clusters."""

import json
import re
import subprocess
from importlib import resources

import jsonschema
import pytest

from selfreg_ray.spec.load import parse_yaml
from tests.support import PROJECT

CLUSTERS = PROJECT / "clusters"


@pytest.mark.parametrize("name", ["aws", "gcp", "on-premises"])
def test_launcher_files_meet_rays_schema_with_the_token_on(name):
    config = parse_yaml((CLUSTERS / f"{name}.yaml").read_text())
    jsonschema.validate(
        config, json.loads((resources.files("ray.autoscaler") / "ray-schema.json").read_text())
    )
    head, worker = (config[f"{node}_start_ray_commands"][-1] for node in ("head", "worker"))
    assert all(line.startswith("RAY_AUTH_MODE=token ray start") for line in (head, worker))
    assert "--dashboard-host=127.0.0.1" in head
    assert "security_group" not in config["provider"]


def test_the_ray_job_has_the_token_on_and_no_outside_address():
    import ray

    job = parse_yaml((CLUSTERS / "rayjob.yaml").read_text())["spec"]
    cluster = job["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    subprocess.run(["bash", "-n", "-c", job["entrypoint"]], check=True)
    subprocess.run(["bash", "-n", CLUSTERS / "slurm.sh"], check=True)


def read(name):
    return parse_yaml((CLUSTERS / name).read_text())


def test_the_image_asks_for_the_cards_and_each_file_names_a_driver_for_torchs_cuda():
    import torch

    image = (CLUSTERS / "Dockerfile").read_text()
    assert "NVIDIA_VISIBLE_DEVICES=all" in image
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in image
    # NVIDIA's least driver for each major version of CUDA.
    driver = {"12": "525", "13": "580"}[(torch.version.cuda or "13").partition(".")[0]]
    for name in ("Dockerfile", "aws.yaml", "gcp.yaml", "on-premises.yaml", "rayjob.yaml"):
        assert f"{driver} or later" in (CLUSTERS / name).read_text().replace("\n# ", " "), name


@pytest.mark.slow
def test_the_aws_template_meets_the_providers_schemas():
    from cfnlint.api import lint

    assert lint((CLUSTERS / "aws-setup.yaml").read_text(), regions=["us-west-2"]) == []


def test_on_aws_the_head_may_pass_the_workers_role_and_end_them():
    cluster, made = read("aws.yaml"), read("aws-setup.yaml")["Resources"]
    profiles = {
        found["Properties"]["InstanceProfileName"]: found["Properties"]["Roles"][0]["Ref"]
        for found in made.values()
        if found["Type"] == "AWS::IAM::InstanceProfile"
    }
    head, worker = (
        profiles[kind["node_config"]["IamInstanceProfile"]["Name"]]
        for kind in cluster["available_node_types"].values()
    )
    statements = made[head]["Properties"]["Policies"][0]["PolicyDocument"]["Statement"]
    allowed = {action: statement for statement in statements for action in statement["Action"]}
    assert allowed["iam:PassRole"]["Resource"] == {"Fn::GetAtt": [worker, "Arn"]}
    tags = allowed["ec2:TerminateInstances"]["Condition"]["StringEquals"]
    from ray.autoscaler.tags import TAG_RAY_CLUSTER_NAME

    assert tags == {f"aws:ResourceTag/{TAG_RAY_CLUSTER_NAME}": cluster["cluster_name"]}
    assert "Policies" not in made[worker]["Properties"]


def test_on_gcp_the_setup_makes_the_accounts_that_the_nodes_get():
    script = (CLUSTERS / "gcp-setup.sh").read_text()
    subprocess.run(["bash", "-n", "-c", script], check=True)
    launcher = (resources.files("ray.autoscaler") / "_private/gcp/config.py").read_text()
    assert 'RAY + "-sa-" + VERSION' in launcher
    worker = read("gcp.yaml")["available_node_types"]["gpu"]["node_config"]["serviceAccounts"][0]
    made = re.search(r"for name in (.*);", script)[1].split()
    assert made == ["ray-autoscaler-sa-v1", worker["email"].partition("@")[0]]


def test_every_node_can_pull_a_private_image_and_workers_scale_to_zero():
    for name in ("aws.yaml", "gcp.yaml"):
        assert "docker login" in read(name)["initialization_commands"][-1]
        assert read(name)["available_node_types"]["gpu"]["min_workers"] == 0
    job = read("rayjob.yaml")["spec"]
    (workers,), head = (job["rayClusterSpec"][k] for k in ("workerGroupSpecs", "headGroupSpec"))
    pods = [job["submitterPodTemplate"], head["template"], workers["template"]]
    assert all(pod["spec"]["imagePullSecrets"] for pod in pods)
    assert workers["minReplicas"] == workers["replicas"] == 0

"""Pretrained weights from Hugging Face."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch

from tests.support import same

NAME = "resnet18.a1_in1k"


def loaded(function, **environment):
    """The weights that a new process gets from that function."""
    code = (
        "import safetensors.torch, timm; from selfreg_ray.methods import timm_model;"
        f"safetensors.torch.save_file({function}({NAME!r}, True).state_dict(), 'weights')"
    )
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, check=True, timeout=200
    )
    return safetensors.torch.load(Path("weights").read_bytes())


@pytest.mark.slow
def test_downloaded_weights_are_loaded_without_asking_the_hub_again():
    expected = loaded("timm.create_model")
    with socket.create_server(("127.0.0.1", 0)) as hub:
        found = loaded("timm_model", HF_ENDPOINT=f"http://127.0.0.1:{hub.getsockname()[1]}")
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert same(found, expected)

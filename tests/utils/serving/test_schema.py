import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["coverage", "fuzzing"])
def test_schemathesis_finds_no_failure(server, phase):
    # A schema cannot say which strings are class names or images, so a request that fits it may get a 400.
    excluded_checks = ["positive_data_acceptance"]
    if phase == "fuzzing":  # it counts an empty array as an invalid form field, but sends it by omitting the field
        excluded_checks.append("negative_data_rejection")
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", f"--phases={phase}"]
    command += ["--seed=1", "--max-examples=30", "--checks=all", f"--exclude-checks={','.join(excluded_checks)}"]
    previous_count = server.read_metric("lookonce_batch_size_count")
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert server.read_metric("lookonce_batch_size_count") > previous_count, "no request reached the model"

"""lm-eval scores a multiple-choice task through Draftlane as it does through vLLM's own server."""

import json
import os
import subprocess
import sys

import pytest

from draftlane.engines.vllm import environment
from tests.support.processes import SMALL_MODEL, Process, free_port, http, serve, wait_for

pytestmark = pytest.mark.thorough

PACKAGES = ("lm-eval[api]==0.4.13", "transformers")
ENGINE = ("--dtype", "float32", "--enforce-eager", "--max-model-len", "512")
ENGINE += ("--kv-cache-memory-bytes", "200M", "--gpu-memory-utilization", "0.05")
QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Lisbon", "New York City"], 0),
    ("Which animal barks?", ["a goldfish", "a dog", "a sparrow"], 1),
    ("What do bees make?", ["steel", "crème brûlée", "honey"], 2),
    ("What is 17 times 23?", ["381", "391", "401"], 1),
    ("Which planet is nearest to the sun?", ["Mercury", "Earth", "Neptune"], 0),
    ("Which of these is a prime?", ["91", "100", "97"], 2),
]


@pytest.fixture(scope="module")
def lm_eval(tmp_path_factory):
    """Returns a function that gives a server's accuracy, and the log-likelihood of every choice."""
    folder = tmp_path_factory.mktemp("lm-eval")
    python = folder / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *PACKAGES], check=True)
    rows = [dict(zip(("question", "choices", "label"), row, strict=True)) for row in QUESTIONS]
    (folder / "quiz.json").write_text(json.dumps(rows))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "quiz.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "tasks").mkdir()
    (folder / "tasks/quiz.yaml").write_text(json.dumps(task))

    def score(url):
        output = tmp_path_factory.mktemp("scores")
        model = f"model={SMALL_MODEL},base_url={url}/v1/completions,max_length=512"
        command = [python, "-m", "lm_eval", "--model", "local-completions", "--model_args", model]
        command += ["--tasks", folder / "tasks/quiz.yaml", "--batch_size", "4"]
        command += ["--log_samples", "--output_path", output]
        subprocess.run(
            command, env=os.environ | {"HF_DATASETS_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}, check=True
        )
        samples = list(map(json.loads, next(output.rglob("samples_*")).read_text().splitlines()))
        likelihoods = [float(choice[0]) for sample in samples for choice in sample["filtered_resps"]]
        return [sample["acc"] for sample in samples], likelihoods

    return score


def is_healthy(server, url):
    server.assert_alive()
    try:
        return http("GET", f"{url}/health")[0] == 200
    except OSError:
        return False


def test_the_scores_are_those_of_vllms_server(lm_eval):
    with serve(SMALL_MODEL, *ENGINE, "--speculate", "ngram") as draftlane:
        right, likelihoods = lm_eval(draftlane.url)

    port = free_port()
    prepared = f"import runpy, {environment.__name__} as environment; environment.prepare({{}})"
    start = f"{prepared}; runpy.run_module('vllm.entrypoints.openai.api_server', run_name='__main__')"
    flags = (*ENGINE, "--model", SMALL_MODEL, "--host", "127.0.0.1", "--port", port)
    with Process(sys.executable, "-c", start, *flags) as vllm:
        url = f"http://127.0.0.1:{port}"
        wait_for(lambda: is_healthy(vllm, url), "vLLM's server", seconds=600)
        expected_right, expected_likelihoods = lm_eval(url)

    assert right == expected_right
    assert sum(right) >= 3
    assert len(likelihoods) == 3 * len(QUESTIONS)
    assert likelihoods == pytest.approx(expected_likelihoods, abs=1e-3)

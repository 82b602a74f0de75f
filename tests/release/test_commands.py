"""Scripts written for the release still run, and the files that it wrote still open."""

import json

import pytest

from tests.release import DATA, launches, lost, observe, released, shape
from tests.support.checkpoints import targets
from tests.support.processes import draftlane


def test_every_flag_is_still_there():
    assert lost(released("flags.txt"), observe.flags()) == []


def test_check_keeps_its_fields_and_exit_codes(tmp_path):
    assert lost(released("check.txt"), observe.check_fields(tmp_path)) == []


def test_a_released_sweep_gives_the_same_rows_and_advice(tmp_path):
    old, new = released("report.json"), observe.report(DATA / "sweep.csv", tmp_path)
    for old_row, new_row in zip(old["rows"], new["rows"], strict=True):
        assert old_row.items() <= new_row.items()
    for target, advice in old["recommendations"].items():
        assert new["recommendations"][target]["command"] == advice["command"]
    assert lost(shape(old), shape(new)) == []


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "drafter"
    folder.mkdir()
    for file in (DATA / "drafter").iterdir():
        (folder / file.name).write_text(file.read_text().replace("FOLDER", str(tmp_path)))
    return folder


def test_a_released_training_run_is_known_by_its_prompts_and_not_repeated(folder, tmp_path):
    record = json.loads((folder / "training.json").read_text())

    printed = json.loads(
        observe.output_of("train", targets.llama(tmp_path), *launches.TRAINING, "-o", folder)
    )

    assert record.pop("job").items() <= printed["training"]["job"].items()
    assert record.items() <= printed["training"].items()
    assert lost(released("train.txt"), shape(printed)) == []


def test_a_run_whose_prompts_are_now_read_otherwise_says_so_and_keeps_its_files(folder, tmp_path):
    prompts = tmp_path / "prompts.jsonl"  # The release left `system_prompt` out.
    prompts.write_text(
        (DATA / "prompts.jsonl").read_text().replace('"abc def"', '"abc def", "system_prompt": "xyz"')
    )
    before = {file.name: file.read_bytes() for file in folder.iterdir()}

    result = draftlane(
        "train", targets.llama(tmp_path), "--prompts", prompts, *launches.TRAINING[2:], "-o", folder
    )

    assert result.returncode == 2
    assert "an earlier release read differently" in result.stderr and "new folder" in result.stderr
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before

"""Scripts written for the release still run, and the files that it wrote still open."""

import json

from tests.release import DATA, launches, lost, observe, released, shape
from tests.support.checkpoints import targets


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


def test_a_released_training_run_is_known_by_its_prompts_and_not_repeated(tmp_path):
    folder = tmp_path / "drafter"
    folder.mkdir()
    for file in (DATA / "drafter").iterdir():
        (folder / file.name).write_text(file.read_text().replace("FOLDER", str(tmp_path)))
    record = json.loads((folder / "training.json").read_text())

    printed = json.loads(
        observe.output_of("train", targets.llama(tmp_path), *launches.TRAINING, "-o", folder)
    )

    assert record.items() <= printed["training"].items()
    assert lost(released("train.txt"), shape(printed)) == []

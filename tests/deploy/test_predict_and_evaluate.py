import io
import json
import shutil
from collections import Counter
from contextlib import redirect_stdout

import pytest
from recorder import Recorder

import drod
from drod._utils.errors import DrodError


def test_evaluating_and_predicting_repeat_the_runs_own_scores(finished, colours):
    results = drod.read_results(str(finished))
    evaluation = drod.evaluate(finished)
    assert drod.evaluate(finished, data=colours) == evaluation
    for index, (scored, reported) in enumerate(zip(evaluation.tiers, results.tiers, strict=True)):
        assert scored.hits == reported.test_hits
        assert scored.accuracy_per_class == pytest.approx(reported.accuracy_per_class)
        answers = drod.predict(finished, colours / "test", tier=index)
        right = Counter(answer.label for answer in answers if answer.label == answer.path.parent.name)
        assert tuple(right[name] for name in results.classes) == reported.test_hits


def test_a_prediction_does_not_depend_on_its_company(finished, colours):
    together = drod.predict(finished, [colours / "test"])[5]
    (alone,) = drod.predict(finished, together.path)
    assert (alone.label, alone.probability) == (together.label, pytest.approx(together.probability, abs=1e-4))


def test_classes_are_matched_by_name_and_strangers_are_named(finished, colours, tmp_path):
    shutil.copytree(colours / "test" / "red", tmp_path / "RED")
    shutil.copytree(colours / "test" / "blue", tmp_path / "mauve")
    display, own = Recorder(), drod.evaluate(finished)
    evaluation = drod.evaluate(finished, data=tmp_path, display=display)
    assert evaluation.unknown_classes == {"mauve": 8}
    assert "mauve" in display.warnings[0]
    assert evaluation.tiers[0].accuracy_per_image == 12.5 * own.tiers[0].hits[own.classes.index("red")]
    (tmp_path / "RED").rename(tmp_path / "rust")
    with pytest.raises(DrodError, match="knows none of the classes"):
        drod.evaluate(finished, data=tmp_path)


def test_json_stands_alone_and_names_stay_text(command, finished, colours):
    status, out, _ = command("predict", finished, colours / "test" / "red", "--json")
    assert (status, [list(row) for row in json.loads(out)]) == (
        0,
        [["path", "label", "probability", "sure", "unknown", "likeliest"]] * 8,
    )
    assert json.loads(command("evaluate", finished, "--json")[1])["images"] == [8] * 6
    assert "[bold]pink" in command("evaluate", finished)[1]


def test_a_name_that_the_output_cannot_encode_is_spelled_out(command, finished, colours):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)) as output:
        assert command("predict", finished, colours / "test" / "青緑")[0] == 0
        assert command("evaluate", finished)[0] == 0
    assert output.buffer.getvalue().count(rb"\u9752\u7dd1") >= 9


def test_mistakes_get_a_line_and_no_output(command, finished, colours, tmp_path):
    (tmp_path / "torn.png").write_bytes(b"\x89PNG")
    for arguments, cause in [
        ((finished, tmp_path / "torn.png"), "torn.png"),
        ((finished, colours, "--tier", -1), "no tier -1"),
        ((finished, colours, "--tier", 2), "no tier 2"),
        ((tmp_path, colours), "not a finished run"),
    ]:
        status, out, error = command("predict", *arguments, "--json")
        assert (status, out, cause in error) == (2, "", True)


def test_a_models_file_serves_in_place_of_its_run(finished, colours, tmp_path):
    shared = shutil.copy(finished / "model.safetensors", tmp_path / "shared.safetensors")
    assert drod.evaluate(shared, data=colours) == drod.evaluate(finished)
    with pytest.raises(DrodError, match="not a finished run"):
        drod.evaluate("x" * 300)


def test_an_unreadable_file_is_passed_over_in_a_folder_but_not_if_it_is_named(finished, colours, tmp_path):
    good, bad = shutil.copy(next((colours / "test" / "red").iterdir()), tmp_path), tmp_path / "bad.png"
    bad.write_text("<html>")
    display = Recorder()
    assert len(drod.predict(finished, tmp_path, display=display)) == 1
    assert "bad.png" in display.warnings[0]
    with pytest.raises(DrodError, match=r"Cannot read .*bad\.png"):
        drod.predict(finished, [bad, good])

import pytest
import tiny

import drod
from drod.methods.experiment import assemble
from drod.studies.sweep.worker import attempt

PLUGIN = """
from drod.methods import Continual, register
from {helper} import FACTOR

@register("{name}")
class Scaled(Continual):
    extra: float = FACTOR
"""


def write_plugin(folder, name, factor):
    (folder / f"{name}_helper.py").write_text(f"FACTOR = {factor}\n")
    (folder / f"{name}.py").write_text(PLUGIN.format(helper=f"{name}_helper", name=name))
    return {"plugins": [str(folder / f"{name}.py")], "continual.method": name}


def assembled(overrides):
    return assemble(drod.load_settings("demo", overrides))


def test_a_plugin_brings_options_and_an_edit_beside_it_is_noticed(tmp_path):
    before = assembled(write_plugin(tmp_path, "edited", 2.0))
    after = assembled(write_plugin(tmp_path, "edited", 30.5))
    assert [each.settings.options["edited"] for each in (before, after)] == [{"extra": 2}, {"extra": 30.5}]
    assert before.plugin_digests != after.plugin_digests


def test_a_plugin_can_be_a_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    overrides = write_plugin(tmp_path, "as_module", 2.0) | {
        "plugins": ["as_module"],
        "options.as_module.extra": 7,
    }
    assert assembled(overrides).continual.extra == 7


def test_a_scheme_that_refuses_the_server_rule_does_so_before_any_data_is_read(monkeypatch):
    def refuse(self, chosen):
        raise drod.DrodError("It needs another rule.")

    monkeypatch.setattr(drod.methods.Scheme, "server_rule", refuse)
    with pytest.raises(drod.DrodError, match="another rule"):
        assembled({})


def test_only_the_options_of_methods_in_use_are_kept():
    options = assembled({"method.scheme": "heterofl", "options.ewc.strength": 5}).settings.options
    assert options == {"heterofl": {"clip": 0.0, "label_mask": True}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method.scheme": "fjrod"}, "Did you mean fjord"),
        ({"options.derp.alpha": 1}, "Did you mean derpp"),
        ({"options.derpp.alfa": 1}, r"Did you mean options\.derpp\.alpha"),
        ({"options.derpp.alpha": -1}, r"options\.derpp\.alpha cannot take -1"),
        ({"options.er.alpha": 1}, "er takes no options"),
        ({"plugins": ["absent.py"]}, "no such file"),
        ({"plugins": ["no_such_module"]}, "neither"),
    ],
)
def test_mistakes_in_names_and_options_are_told(overrides, message):
    with pytest.raises(drod.DrodError, match=message):
        assembled(overrides)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", r"ZeroDivisionError.*faulty\.py, line 2"),
        ("def (", "SyntaxError"),
        ("register('er')(Continual)", "already a value of continual.method"),
        ("register('fedprox')(Continual)", "already a value of method.client"),
        ("register('plain')(dict)", "must derive from"),
        (
            "@register('faulty')\nclass G(Geometry):\n"
            " def cut(self, allowance): return Shape((99,) * 4, (1,) * 8, (8,))",
            "must fit in",
        ),
    ],
)
def test_a_faulty_plugin_is_named(body, message, tmp_path):
    (tmp_path / "faulty.py").write_text(f"from drod.methods import *\n{body}\n")
    with pytest.raises(drod.DrodError, match=message):
        drod.plan("demo", overrides={"plugins": [tmp_path / "faulty.py"], "method.geometry": "faulty"})


@pytest.mark.usefixtures("no_report")
def test_a_run_warns_of_a_changed_plugin_and_its_outputs_open_without_it(patterns, tmp_path):
    tiny.run(patterns, tmp_path / "run", write_plugin(tmp_path, "changing", 2.0))
    with (tmp_path / "changing.py").open("a") as file:
        file.write("# edited\n")
    notes = tiny.Notes()
    results = tiny.run(
        patterns,
        tmp_path / "run",
        {"plugins": [str(tmp_path / "changing.py")], "continual.method": "changing"},
        notes,
    )
    assert "has changed" in notes.warnings[0]
    (tmp_path / "changing.py").unlink()
    assert drod.read_results(tmp_path / "run") == results


@pytest.mark.usefixtures("no_report")
def test_an_unfinished_run_never_mixes_two_versions_of_a_plugin(patterns, tmp_path):
    def stop_then_edit(out):
        with pytest.raises(KeyboardInterrupt):
            tiny.run(patterns, out, write(2.0), tiny.Notes(stop_after=1))
        return drod.load_settings(out / "config.toml", write(0.5))

    def write(factor):
        (tmp_path / "scaled.py").write_text(
            CELL.replace("1.0", str(factor)).replace("test_in_notebook", "mixed")
        )
        return {"plugins": [str(tmp_path / "scaled.py")], "continual.method": "mixed", "data.tasks": 1}

    settings = stop_then_edit(tmp_path / "cell")
    with pytest.raises(drod.DrodError, match=r"earlier definition of .*scaled\.py"):
        drod.run(settings, out=tmp_path / "cell")
    assert attempt(settings, tmp_path / "cell", notes := tiny.Notes()) is None
    assert "starts again" in notes.warnings[0]
    drod.run(settings, out=tmp_path / "clean")
    assert tiny.same_tensors(*map(tiny.final_tensors, (tmp_path / "cell", tmp_path / "clean")))


def test_only_a_plugin_that_a_run_may_depend_on_is_tracked(tmp_path):
    used, idle = (write_plugin(tmp_path, name, 1)["plugins"][0] for name in ("used", "idle"))
    (patch := tmp_path / "patch.py").write_text("")
    experiment = assembled({"plugins": [used, idle, str(patch)], "continual.method": "used"})
    assert experiment.plugin_digests.keys() == {used, str(patch)}


def test_versions_of_a_plugin_that_share_their_names_each_run_their_own_code(tmp_path):
    versions = {}
    for factor in (1, 2):
        (folder := tmp_path / f"v{factor}").mkdir()
        versions[factor] = write_plugin(folder, "versioned", factor)
    assert [assembled(versions[factor]).continual.extra for factor in (1, 2, 1, 2)] == [1, 2, 1, 2]


def test_a_plugin_takes_its_name_back_from_another(tmp_path):
    write_plugin(tmp_path, "first", 1)
    write_plugin(tmp_path, "second", 2)
    (tmp_path / "second.py").write_text(PLUGIN.format(helper="second_helper", name="first"))
    chosen = [{"plugins": [tmp_path / f"{file}.py"]} for file in ("first", "second", "first")]
    assert [assembled(one | {"continual.method": "first"}).continual.extra for one in chosen] == [1, 2, 1]


def test_an_edit_elsewhere_in_a_plugins_package_is_noticed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (package := tmp_path / "my_lab").mkdir()
    (package / "__init__.py").touch()
    (package / "rule.py").write_text(PLUGIN.format(helper="my_lab.values", name="packaged"))
    found = []
    for factor in (2.0, 30.5):
        (package / "values.py").write_text(f"FACTOR = {factor}\n")
        found.append(assembled({"plugins": ["my_lab.rule"], "continual.method": "packaged"}))
    assert [one.continual.extra for one in found] == [2, 30.5]
    assert found[0].plugin_digests != found[1].plugin_digests


def test_an_option_that_defaults_to_infinity_is_refused(tmp_path):
    with pytest.raises(drod.DrodError, match=r"options\.endless\.extra defaults to inf"):
        assembled(write_plugin(tmp_path, "endless", "float('inf')"))


CELL = """
from drod.methods import ER, register
SCALE = 1.0
def helper(loss):
    return loss * SCALE
@register("test_in_notebook")
class Mine(ER):
    def loss(self, logits, batch):
        return helper(batch.cross_entropy(logits))
"""


@pytest.mark.usefixtures("no_report")
def test_a_method_that_is_redefined_in_a_notebook_never_gets_the_old_results(patterns, tmp_path):
    def run(cell):
        exec(cell, {"__name__": "notebook"})
        return tiny.run(patterns, tmp_path, {"continual.method": "test_in_notebook", "data.tasks": 1})

    assert run(CELL) == run("# a comment\n" + CELL)
    for old, new in [
        ("(logits))", "(logits / 2))"),
        ("loss * SCALE", "loss / SCALE"),
        ("1.0", "2.0"),
        ("    def loss", "    replay_draws = 2\n    def loss"),
    ]:
        with pytest.raises(drod.DrodError, match="earlier definition of test_in_notebook"):
            run(CELL.replace(old, new))


@pytest.mark.parametrize(
    ("key", "value", "hint"),
    [
        ("method.scheme", "fedprox", "It is a value of method.client"),
        ("method.scheme", "fedproto", "Choose from"),
        ("continual.method", "der", "Did you mean derpp"),
        ("model.backbone", "resnet101", "Choose from"),
        ("train.learning_rate", 1, "train has: .* lr"),
        ("continual.buffer_size", 1, r"Did you mean continual\.buffer\?"),
        ("options.derpp.gamma", 1, "has: alpha, beta"),
    ],
)
def test_a_hint_names_only_what_was_likely_meant(key, value, hint):
    with pytest.raises(drod.DrodError, match=hint):
        drod.plan("demo", overrides={key: value})

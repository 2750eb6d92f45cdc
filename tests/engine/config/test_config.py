import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.loading import build_config, load_config, parse_overrides
from fastecb.engine.config.schema import Config, differences, from_dict
from fastecb.engine.runs.folder import RunFolder

CLEAN = "data:\n  root: fotos/größe\n  source: a\n  target: b\noptimizer:\n  vit_lr: 1e-4\n  cnn_lr: 3E-3\n"


def loaded(tmp_path, text=CLEAN, *overrides, encoding="utf-8"):
    path = tmp_path / "task.yaml"
    path.write_bytes(text.encode(encoding))
    return load_config(path, parse_overrides(overrides))


def test_defaults_are_the_papers():
    config, method = Config(), load_config("demo").method.settings
    assert (config.optimizer.vit_lr, config.optimizer.cnn_lr, config.optimizer.head_lr) == (1e-4, 1e-3, 1e-2)
    assert (method["tau_vit"], method["tau_cnn"], config.schedule.batch_size) == (0.6, 0.9, 32)
    assert (config.steps("warmup"), config.steps("adapt")) == (100_000, 50_000)


def test_exponents_are_numbers(tmp_path):
    config = loaded(tmp_path, CLEAN, "optimizer.head_lr=2e-2", "schedule.warmup_steps=1e5")
    assert (config.optimizer.vit_lr, config.optimizer.cnn_lr, config.optimizer.head_lr) == (1e-4, 3e-3, 2e-2)
    assert config.schedule.warmup_steps == 100_000


def test_leading_zeros_are_not_octal(tmp_path):
    config = loaded(tmp_path, CLEAN.replace("source: a", "source: 007") + "seed: 010")
    assert (config.seed, config.data.source) == (10, "007")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    assert loaded(tmp_path, CLEAN.replace("\n", " \r\n"), encoding=encoding) == loaded(tmp_path)


def test_text_overrides_stay_as_typed(tmp_path):
    config = loaded(tmp_path, CLEAN, "data.source=007", "data.target=no", "output=a=b: #c")
    assert (config.data.source, config.data.target, config.output) == ("007", "no", "a=b: #c")


def test_an_override_adds_to_a_table(tmp_path):
    config = loaded(tmp_path, CLEAN + "model: {vit_kwargs: {depth: 2}}", "model.vit_kwargs.drop_rate=1e-1")
    assert config.model.vit_kwargs == {"depth": 2, "drop_rate": 0.1}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("method.tau_vti=0.5", "Did you mean `method.tau_vit`"),
        ("batch_size=8", "Did you mean `schedule.batch_size`"),
        ("method.tau_vit=60", "is 60, but must be from 0 to 1"),
        ("optimizer.cnn_lr=.nan", "optimizer.cnn_lr is nan"),
        ("optimizer.cnn_lr=0,001", "optimizer.cnn_lr is '0,001'"),
        ("schedule.batch_size=2.5", "schedule.batch_size is 2.5"),
        ("data.shots=yes", "data.shots must be a number"),
        ("runtime.precision=fp16", "'auto', 'bf16', 'fp32' or 'fp64'"),
        ("seed", "key=value"),
        ("data=3", "is a section"),
        ("data.root=", "data.root is not set"),
    ],
)
def test_a_mistaken_override_is_named(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, CLEAN, override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "data:\n  shots: 1\n", "`data` is given twice"),
        (CLEAN.replace("source: a", "source: 2019"), "put it in quotes"),
        (CLEAN.replace("  root", "\troot"), "line 2"),
        (CLEAN + "shedule:\n  batch_size: 2\n", "Did you mean `schedule`"),
        ("- a list", "key: value"),
        ("x: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=range(7),
)
def test_a_mistaken_file_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, text)


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(InputError, match="The presets are demo, "):
        load_config("dmeo")


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.floats(0, 1), st.integers(0, 10**6))
def test_a_threshold_shapes_only_the_adaptation_and_its_length_shapes_nothing(tau, steps):
    base = load_config("demo")
    changed = build_config(base.to_dict(), {"method.tau_vit": tau, "schedule.adapt_steps": steps})
    assert from_dict(changed.to_dict()) == changed
    assert not differences(base, changed, "warmup")
    assert len(differences(base, changed)) == (tau != base.method.settings["tau_vit"])


SGD, ADAMW = (1e-4, 1e-3, 1e-2, 5e-4), (5e-5, 4e-4, 4e-3, 0.05)
TASK = {"data": {"root": "images", "source": "a", "target": "b"}}


def by_rule(config):
    optimizer = config.optimizer
    return optimizer.vit_lr, optimizer.cnn_lr, optimizer.head_lr, optimizer.weight_decay


def test_each_rule_has_its_own_defaults_and_a_chosen_value_outlasts_the_rule():
    sgd, adamw = build_config(TASK), build_config(TASK, {"optimizer.rule": "adamw"})
    assert (by_rule(sgd), by_rule(adamw)) == (SGD, ADAMW)
    assert build_config(sgd.to_dict(), {"optimizer.rule": "adamw"}) == adamw
    assert build_config(adamw.to_dict(), {"optimizer.rule": "sgd"}) == sgd
    chosen = build_config(TASK, {"optimizer.cnn_lr": 0.3}, {"optimizer": {"rule": "adamw", "head_lr": 1e-2}})
    assert by_rule(chosen) == (5e-5, 0.3, 1e-2, 0.05)


def test_an_adamw_run_that_began_with_sgds_defaults_keeps_them(tmp_path):
    command = {"output": str(tmp_path), "optimizer.rule": "adamw", "optimizer.cnn_lr": 0.3}
    old = {"optimizer.vit_lr": 1e-4, "optimizer.head_lr": 1e-2, "optimizer.weight_decay": 5e-4}
    folder, stored = RunFolder(tmp_path), build_config(TASK, command | old)
    folder.write_config(stored)
    folder.metrics_file.write_text("{}\n")
    assert load_config(TASK, command) == load_config(folder.config_file) == stored
    assert load_config(TASK, command | {"optimizer.head_lr": 4e-3}).optimizer.head_lr == 4e-3

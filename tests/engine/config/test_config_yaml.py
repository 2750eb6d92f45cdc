import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.loading import load_config, parse_overrides
from fastecb.engine.config.yaml_text import as_yaml, read_value, read_yaml

TASK = "data: {root: images, source: a, target: b}\n"


def doubling(first, again):
    return "\n".join(
        [f"a0: &a0 {first}", *(f"a{n}: &a{n} " + again.replace("*", f"*a{n - 1}") for n in range(1, 60))]
    )


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (doubling("[x]", "[*, *]"), "more than 20,000 values"),
        (doubling("{x: 1}", "{<<: [*, *]}"), "more than 20,000 values"),
        (f"a: &a {'x' * 10**4}\nb: [{'*a, ' * 300}]", "more than 20,000 values"),
        ("a: &a [*a]", "more than 20,000 values"),
        ("a: " + "[" * 40 + "]" * 40, "more than 32 deep"),
    ],
    ids=["aliases", "merges", "long text", "itself", "nesting"],
)
def test_a_small_file_that_stands_for_a_vast_one_is_refused(tmp_path, text, message, stored):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_yaml(path, stored=stored)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_no_break_spaces_pasted_from_a_page_are_spaces_but_not_inside_a_name(tmp_path, encoding):
    (path := tmp_path / "config.yaml").write_text(
        "data:\n~~root:~my~photos\n~~source:\n~~-~a\n".replace("~", "\xa0"), encoding
    )
    assert read_yaml(path) == {"data": {"root": "my\xa0photos", "source": ["a"]}}


def test_aliases_and_merges_work():
    assert read_value("{a: &a {x: 1, y: 2}, b: {<<: *a, y: 3}}", "")["b"] == {"x": 1, "y": 3}


def test_a_real_number_with_three_decimals_is_an_ordinary_one():
    value = read_value("{mlp_ratio: 4.000}", "")
    assert as_yaml(value) == yaml.safe_dump(value) == "mlp_ratio: 4.0\n"


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("019.eE+-_:x", max_size=6) | st.floats(allow_nan=False) | st.integers())
def test_what_is_written_reads_back(value):
    assert read_value(as_yaml({"key": value}), "") == {"key": value}


@pytest.mark.parametrize("text", ["10.000", "'10.000'", "1.500", "100.000"])
def test_a_count_with_a_dot_in_it_is_not_guessed_at(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(f"{TASK}schedule: {{adapt_steps: {text}}}")
    with pytest.raises(InputError, match=r"adapt_steps is [\d.]+, which could be \d{4,6} or"):
        load_config(path)
    with pytest.raises(InputError, match=r"conquer_steps is [\d.]+, which could be"):
        load_config("demo", parse_overrides([f"method.conquer_steps={text}"]))


def test_numbers_that_are_in_no_doubt_are_read():
    texts = [
        "schedule.adapt_steps=1e4",
        "schedule.warmup_steps=10_000",
        "seed=2.0",
        "optimizer.lr_power=1.000",
    ]
    config = load_config("demo", parse_overrides(texts))
    assert (config.steps("adapt"), config.steps("warmup"), config.seed) == (10_000, 10_000, 2)
    assert config.optimizer.lr_power == 1 and type(config.optimizer.lr_power) is float


def test_a_key_given_both_dotted_and_in_its_section_is_refused(tmp_path):
    (path := tmp_path / "config.yaml").write_text(f"{TASK}data.target: c")
    with pytest.raises(InputError, match=r"`data\.target` is given twice"):
        load_config(path)

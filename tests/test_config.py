import codecs

import pytest

from shardparity import Plan, UsageError
from shardparity.config.loading import load_settings

TOML = 'dtype = "bfloat16"\natol = 1e-5\nmodels = ["bert", "t5"]\n[plan]\npp = 2\nlayers_per_stage = [1, -1]\n'
YAML = "dtype: bfloat16\natol: 1e-5\nmodels: [bert, t5]\nplan:\n  pp: 2\n  layers_per_stage: [1, -1]\n"
PYPROJECT = "[tool.shardparity]\n" + TOML.replace("[plan]", "[tool.shardparity.plan]")


def assert_is_the_sample(settings):
    assert (settings.dtype, settings.atol, settings.models) == ("bfloat16", 1e-5, ("bert", "t5"))
    assert settings.plan == Plan(pp=2, layers_per_stage=(1, -1))


@pytest.mark.parametrize(
    ("name", "text"), [("shardparity.toml", TOML), ("shardparity.yaml", YAML), ("pyproject.toml", PYPROJECT)]
)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("bfloat16", "BF16 ").replace("layers_per_stage", "Layers-Per-Stage").encode(),
    ],
    ids=["plain", "windows", "utf-16", "typed"],
)
def test_every_form_reads_alike(folder, name, text, save):
    (folder / name).write_bytes(save(text))
    assert_is_the_sample(load_settings({}))


def test_a_pyproject_without_our_table_is_ignored(folder):
    (folder / "pyproject.toml").write_text("[tool.other]\nx = 1\n")
    assert load_settings({}).config_file is None


def test_flags_win_and_leave_the_rest(folder):
    (folder / "shardparity.toml").write_text(TOML)
    settings = load_settings({"dtype": "float32", "microbatches": "3", "seed": None})
    assert (settings.dtype, settings.atol) == ("float32", 1e-5)
    assert settings.plan == Plan(pp=2, layers_per_stage=(1, -1), microbatches=3)


def test_degrees_on_the_command_line_are_the_whole_mesh(folder):
    (folder / "shardparity.toml").write_text(TOML)
    assert load_settings({"tp": "2"}).plan == Plan(tp=2)
    assert load_settings({"pp": "2"}).plan == Plan(pp=2, layers_per_stage=(1, -1))


def test_paths_are_relative_to_the_config(folder):
    (folder / "conf" / "weights").mkdir(parents=True)
    (folder / "conf" / "lines.txt").write_text("a line")
    (folder / "conf" / "own.toml").write_text('samples.text = "lines.txt"\n[[pretrained]]\ncheckpoint = "weights"\n')
    settings = load_settings({"config": "conf/own.toml"})
    assert settings.samples.text[0].file == str(folder / "conf" / "lines.txt")
    assert settings.pretrained[0].checkpoint == "conf/weights"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "timout = 3", "unknown key 'timout'; did you mean 'timeout'"),
        ("a.toml", "pp = 2", "did you mean 'plan.pp'"),
        ("a.toml", "[plan]\nmicro_batches = 2", "plan: unknown key 'micro_batches'; did you mean 'microbatches'"),
        ("a.toml", '[[pretrained]]\ncheckpoint = "a/b"\nklass = "C"', r"pretrained\[0\]: .*did you mean 'class'"),
        ("a.toml", '[[pretrained]]\nclass = "C"', r"pretrained\[0\].checkpoint: this key is required"),
        ("a.toml", "plan.pp = true", "plan.pp: expected a number"),
        ("a.toml", "plan.pp = 2.5", "plan.pp: should be a valid integer"),
        ("a.toml", "plan = 2", "plan: expected a table"),
        ("a.toml", "seed = 1\nSeed = 2", "'seed' is given twice"),
        ("a.toml", "seed = ", "not valid TOML.*line 1|not valid TOML.*end of document"),
        ("a.toml", 'samples.text = "absent.txt"', "there is no file"),
        ("a.toml", 'samples.text = { url = "http://a/b", split = "x" }', "'split' does not go with url"),
        ("a.toml", 'samples.text = "file:///etc/hosts"', "must start with http"),
        ("a.yaml", "seed: 1\nseed: 2", "'seed' is given twice.*line 2"),
        ("a.toml", "seed = 1\natol =\u00a01", "non-breaking space on line 2"),
        ("a.yaml", "seed: [1", "not valid YAML"),
        ("a.yaml", "- 1", "expected a table"),
        ("a.yaml", "seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a.ini", "", "neither TOML nor YAML"),
    ],
)
def test_a_broken_config_names_the_cause(folder, name, text, message):
    (folder / name).write_text(text)
    with pytest.raises(UsageError, match=message) as refused:
        load_settings({"config": name})
    assert str(refused.value).startswith(name)
    assert "\n" not in str(refused.value)


def test_two_configs_are_ambiguous(folder):
    (folder / "shardparity.toml").touch()
    (folder / "shardparity.yaml").touch()
    with pytest.raises(UsageError, match="both"):
        load_settings({})


def test_the_mesh_order_is_fixed():
    plan = Plan(tp=2, axes={"cp": 3}, pp=2, ep=1, fsdp=2, dp=2)
    assert list(plan.degrees) == ["pp", "dp", "fsdp", "tp", "cp"]
    assert plan.world_size == 48


def test_settings_for_inference_lie_over_the_others():
    plan = Plan(pp=2, layers_per_stage=[1, -1], embedding_slices=2, microbatches=4, inference={"microbatches": 1})
    assert str(plan.for_training()) == "pp2+microbatches=4+layers_per_stage=1,-1+embedding_slices=2"
    assert str(plan.for_inference()) == "pp2+microbatches=1+layers_per_stage=1,-1+embedding_slices=2"
    other_way = plan.replace(inference={"embedding_slices_per_stage": [1, 1]}).for_inference()
    assert (other_way.embedding_slices, other_way.embedding_slices_per_stage) == (None, (1, 1))
    assert str(plan.replace(inference={"tp": 4}).for_inference()) == "tp4+microbatches=4+embedding_slices=2"

import pytest

from distributed_rl.config import fitting, loading
from distributed_rl.config.training import Config
from distributed_rl.errors import InputError

CLEAN = "games: [pong, qbert]\ntotal_steps: 1000000\nlearner:\n  lr: 0.0001\n  double: false\n"


@pytest.fixture
def read(tmp_path):
    def read(data):
        (path := tmp_path / "my.yaml").write_bytes(data.encode() if isinstance(data, str) else data)
        return loading.load(Config, [path])

    return read


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("1000000", "1e6").replace("0.0001", "1e-4"),
        CLEAN.replace("1000000", "1_000_000").replace("false", "off"),
        CLEAN.replace("1000000", '"1.0e+6"').replace("0.0001", "'1e-4'"),
        CLEAN.replace("[pong, qbert]", "Pong, ALE/Qbert-v5"),
        CLEAN.replace("learner:\n  lr", "learner.lr").replace("  double", "learner.double"),
        f"---\n{CLEAN}replay:\nmax_minutes: ~\nworkers: {{count: auto}}\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, data):
    config = read(data)
    assert config == read(CLEAN)
    assert (config.games, config.total_steps) == (["pong", "qbert"], 10**6)
    assert (config.learner.lr, config.learner.double) == (1e-4, False)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("learner.lr: 1\nlearner:\n  lr: 2", "line 3: learner.lr is set twice"),
        ("learner:\n  gama: 1", "line 2: unknown setting 'learner.gama'.*'learner.gamma'"),
        ("lr: 1", "did you mean 'learner.lr'"),
        ("learner: 3", "expected `name: value` lines for learner"),
        ("- pong", "expected `name: value`"),
        ("seed: {a: 1}", "seed takes a value"),
        ("seed: 1\ngames:\u00a0pong", "line 2: a no-break space"),
        ("learner:\n\u00a0\u00a0lr: 1", "line 2: a no-break space"),
        ("seed: [", "not valid YAML"),
        (b"\x80\xff", "not valid YAML"),
        ("seed: 1.5", "seed='1.5'.*integer"),
        ("total_steps: 1,000", "total_steps='1,000'"),
        ("learner.gamma: 1.01", "learner.gamma.*less than or equal to 1"),
        ("learner.lr: nan", "finite"),
        ("env.screen_size: 20", "env.screen_size.*36"),
        ("replay.capacity: 100", "learning would never start"),
        ("total_steps: 100", "learning would never start"),
        ("games: pong\nheld_out: PongNoFrameskip-v4", "pong cannot be in both"),
        ("", "holds no settings"),
        ("# lr: 1\nlearner:\n", "holds no settings"),
        ("#" * 1_000_001, "over the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(read, data, message):
    with pytest.raises(InputError, match=message):
        read(data)


def test_sources_stack_left_to_right(configure):
    config = configure("pong", "debug", {"learner": {"gamma": "0.5"}}, seed="3")
    assert (config.learner.batch_size, config.learner.gamma, config.seed) == (16, 0.5, 3)
    assert configure("debug", "pong").learner.batch_size == 128
    assert configure("dqn") == configure()


def test_a_sweep_s_spelling_is_understood(configure):
    config = configure(
        {"learner.lr": "1e-05", "network.dueling": "False", "learner.max_grad_norm": "None"},
        games="['pong', 'MsPacman']",
    )
    assert config.games == ["pong", "ms_pacman"]
    assert (config.learner.lr, config.learner.max_grad_norm) == (1e-5, None)
    assert not config.network.dueling


@pytest.mark.parametrize("preset", sorted(file.stem for file in loading.PRESETS.glob("*.yaml")))
def test_every_preset_takes_debug_and_survives_printing(read, preset):
    config = fitting.fit(
        loading.stack(Config, [preset, "debug", {"run_dir": "runs/é: 12:00"}]), True
    )
    assert read(loading.to_yaml(config)) == config


def test_a_game_cannot_be_held_out_under_another_name(configure):
    with pytest.raises(InputError, match="both games and held_out"):
        configure(games="tests.toy_envs:Left-v0", held_out="Left-v0")

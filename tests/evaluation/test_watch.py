import json

import av
import numpy as np
from PIL import Image, ImageColor

from distributed_rl.cli.main import main
from distributed_rl.evaluation import video
from distributed_rl.evaluation.play import Episode, Rules, episode_seeds, play
from distributed_rl.evaluation.policy import Greedy
from distributed_rl.evaluation.watch import watch
from distributed_rl.runs import checkpoint
from distributed_rl.runs.lookup import find_checkpoint


def test_an_mp4_shows_evaluations_first_episode_in_colour(make_run, capsys):
    run = make_run(games="asterix", **{"env.max_frames": 400})
    assert main(["watch", str(run), "--epsilon=0.5", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    saved, episode = checkpoint.read(find_checkpoint(run)), Episode("asterix", *episode_seeds(0, 1))
    ((_, outcome),) = play([episode], Rules(saved.config.env, saved.spec, 0.5), Greedy(saved))
    assert (result["score"], result["steps"], result["ended"]) == (outcome.score, 100, True)

    (path,) = run.glob("videos/*.mp4")
    with av.open(path) as container:
        assert container.streams.video[0].average_rate == 15
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode()]
    assert len(frames) == 100
    assert np.ptp(frames[50][:, : -video.PANEL_WIDTH], axis=-1).max() > 80


def test_a_gif_ends_at_max_seconds(make_run, tmp_path):
    result = watch(make_run(), game="pong:mode=1", video=tmp_path / "a.GIF", max_seconds=1)
    assert (result["steps"], result["ended"], result["held_out"]) == (15, False, True)
    with Image.open(tmp_path / "a.GIF") as picture:
        assert (picture.format, picture.n_frames) == ("GIF", 15)


def test_bars_follow_the_q_values_and_mark_the_move_made():
    screen = np.zeros((210, 160, 3), np.uint8)
    picture = np.array(video.draw(screen, "", "", {"A": -1.0, "B": 3.0, "C": 1.0}, chosen="C"))

    def lengths(colour):
        counts = (picture == ImageColor.getrgb(colour)).all(-1).sum(1)
        return [counts[video.HEADER + 30 * row + 9] for row in range(3)]

    assert lengths(video.BAR) == [3, 91, 0]
    assert lengths(video.CHOSEN) == [0, 0, 47]

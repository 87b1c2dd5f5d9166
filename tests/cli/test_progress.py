import sys

import pytest

from distributed_rl.cli.progress import progress

ROW = {"global_step": 1000, "updates": 5, "charts/SPS": 100.0, "replay/size": 1000}
ROW |= {"losses/td_loss": 0.25, "time/workers": 0.2, "time/learner": 1.0, "time/replay": 0.0}


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_names_each_figure(configure, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    with progress(configure("debug")) as show:
        show(ROW)
    shown = capsys.readouterr().err
    for part in "steps/s", "loss", "1,000/2,000", "0.25", "20%", "workers on learner", "0:00:10":
        assert part in shown
    assert ("\x1b[" in shown) == terminal

import sys

import pytest
from jupyter_client.manager import run_kernel

from distributed_rl.training.progress import show_progress

ROW = {"global_step": 1000, "updates": 5, "charts/SPS": 100.0, "replay/size": 1234}
ROW |= {"losses/td_loss": 0.25, "time/workers": 0.2, "time/learner": 1.0, "time/replay": 0.0}
ROW |= {"charts/epsilon": 0.37}


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_names_each_figure(configure, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    with show_progress(configure("debug")) as show:
        show({"global_step": 900, "eval/episodic_return": 17.5})
        show(ROW)
    shown = capsys.readouterr().err
    last = shown[shown.index("1,000/2,000") :]
    for part in "17.5", "0.37", "0.25", "1,234", "earning sets the pace", "0:00:10":
        assert part in last
    assert ("\x1b[" in shown) == terminal


@pytest.mark.slow
def test_a_notebook_gets_one_display_that_is_updated_in_place(tmp_path):
    code = "import distributed_rl\n"
    code += f"distributed_rl.train('debug', games='CartPole-v1', run_dir={str(tmp_path)!r})"
    messages = []
    with run_kernel() as kernel:
        reply = kernel.execute_interactive(code, output_hook=messages.append, timeout=300)
    assert reply["content"]["status"] == "ok"
    [shown] = [each["content"] for each in messages if each["msg_type"] == "display_data"]
    updates = [each["content"] for each in messages if each["msg_type"] == "update_display_data"]
    assert {each["transient"]["display_id"] for each in updates} == {*shown["transient"].values()}
    assert "2,000/2,000" in updates[-1]["data"]["text/html"]

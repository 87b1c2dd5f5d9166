import csv
import io

import pytest

from distributed_rl.intervals import Estimate
from distributed_rl.tables import Table, to_csv


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        (Estimate(12345.6, [-100.2, 20000]), "12,346 [-100, 20,000]"),
        (Estimate(-20.74, [-21, -20.48], over_episodes=True), "-20.7 [-21.0, -20.5]†"),
        (Estimate(0.0431), "0.043"),
        (Estimate(-1e-9), "0.000"),
        (Estimate(None), "–"),
    ],
)
def test_a_figure_keeps_the_digits_that_matter(estimate, text):
    assert str(estimate) == text


def test_names_stay_text_in_a_spreadsheet_and_numbers_stay_numbers():
    names = ["=1+1", "-A1", "@x", "\t+1", 'a,"b"\nc', "d\re"]
    table = Table("t", "", ["=name", "score"], [[name, Estimate(-1.25, [-2, 0])] for name in names])
    header, *rows = csv.reader(io.StringIO(to_csv(table.values()), newline=""))

    assert header == ["'=name", "score", "score low", "score high"]
    assert [row[0] for row in rows] == [f"'{name}" for name in names[:4]] + [names[4], "d\ne"]
    assert rows[0][1:] == ["-1.25", "-2", "0"]


def test_names_stay_text_in_latex():
    rows = [["[a]--\\input{x}\n\n^^5c~", Estimate(-1.5, [-2, 1], over_episodes=True)]]
    lines = Table("t", "two\nlines", ["50% & $_#", "<ε>"], rows).latex().splitlines()

    assert lines[:2] == ["% two lines", r"\begin{tabular}{lr}"]
    assert lines[3] == r"50\% \& \$\_\# & \textless{}$\varepsilon$\textgreater{} \\"
    assert lines[5] == (
        r"{[}a{]}-{}-\textbackslash{}input\{x\} \textasciicircum{}\textasciicircum{}5c"
        r"\textasciitilde{} & $-$1.50 {[}$-$2.00, 1.00{]}$^\dagger$ \\"
    )

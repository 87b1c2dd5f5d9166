"""`drl report`"""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="A run folder, or a folder of them such as a sweep's.",
    )
    parser.add_argument(
        "--out",
        default="report.html",
        help="The page to write; or a folder for it, with each table as CSV and LaTeX and each "
        "figure as SVG and PDF. [report.html]",
    )
    parser.add_argument("--title", default="Results", help="The page's heading. [Results]")


def run(arguments: argparse.Namespace) -> None:
    from distributed_rl.reporting.report import report

    print(report(*arguments.runs, out=arguments.out, title=arguments.title))

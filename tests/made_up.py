"""Run folders with made-up episodes on record, and a reader of the report's page."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

from distributed_rl.config.evaluation import EPSILON, ProtocolChanges
from distributed_rl.config.loading import load
from distributed_rl.config.training import Config
from distributed_rl.envs.spec import describe
from distributed_rl.evaluation.play import Rules
from distributed_rl.results.records import EpisodeRecord, Records, Series, freeze
from distributed_rl.runs import checkpoint
from distributed_rl.runs.folder import RunFolder


def scored_run(path, returns, step=100, protocol=None, planned=None, **settings):
    """Adds a checkpoint with no weights, as if `drl eval` had given it `returns`, by game."""
    config = load(Config, [{"games": list(returns), "wandb.mode": "disabled"}, settings])
    spec, home = describe(config.games, config.env), checkpoint.path_for(path, step)
    RunFolder(path).write_config(config)
    saved = checkpoint.Checkpoint(config, spec, checkpoint.Counters(step), config.games, {}, None)
    checkpoint.write(home, saved)
    rules = Rules(ProtocolChanges(**protocol or {}).applied_to(config.env), spec, EPSILON)
    records, weights = Records(path), checkpoint.weights_hash(home)
    for game, scores in returns.items():
        series = Series(step, weights, game, game not in config.games, freeze(rules.describe()), 0)
        for number, score in enumerate(scores):
            record = EpisodeRecord(float(score), 9, False, planned or len(scores))
            records.add(series, number, record)
    return path


class Page(HTMLParser):
    """What a browser would find: tags, addresses, table rows, and the text in each figure."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.rows, self.figures, self.text = set(), [], [], {}, ""
        self.tables, self.order = {}, []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.addresses += [attributes[key] for key in ("src", "href") if key in attributes]
        if tag == "details":
            self.table = self.tables[attributes["id"]] = []
        if tag in ("details", "img"):
            self.order.append(attributes.get("id") or attributes["alt"])
        if tag == "tr":
            self.rows.append([])
            self.table.append(self.rows[-1])
        if "svg" in attributes.get("src", "")[:20]:
            svg = ElementTree.fromstring(base64.b64decode(attributes["src"].split(",")[1]))
            self.figures[attributes["alt"]] = [text.text for text in svg.findall(".//{*}text")]

    def handle_data(self, data):
        self.text += data
        if self.lasttag in ("td", "th") and data.strip():
            self.rows[-1].append(data)

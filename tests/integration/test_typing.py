"""A type checker rejects a misspelt option of each public call, and accepts the correct one."""

import re
import subprocess
import sys

import pytest

from tests.helpers.paths import ROOT

# A call with {} for the keyword, the correct keyword argument, and a misspelt one.
CALLS = [
    ("cfsql.Model({})", "keep=5", "kepe=5"),
    ("cfsql.Model.preset('top', {})", "store=5", "stroe=5"),
    ("cfsql.Model().replace({})", "k=5", "kk=5"),
    ("db.load_ratings('a.csv', {})", "user='u'", "usr='u'"),
    ("db.load_items('a.csv', {})", "title='t'", "titel='t'"),
    ("db.set_source('ratings', 'a.csv', {})", "table='t'", "tabel='t'"),
    ("db.dismiss('a.csv', {})", "item='i'", "itme='i'"),
    ("db.predict('a.csv', {})", "item='i'", "itme='i'"),
    ("db.recommend(1, {})", "because=True", "becuase=True"),
    ("db.recommend_for([1], {})", "skip=1", "skp=1"),
    ("db.similar_items(1, {})", "where='x'", "wher='x'"),
    ("db.export('a.csv', {})", "boost='x'", "bost='x'"),
    ("db.deploy('env:URL', {})", "user='u'", "usr='u'"),
    ("db.evaluate('top', {})", "horizon='7d'", "horizn='7d'"),
    ("db.tune('top', {})", "metric='ndcg'", "metrc='ndcg'"),
    ("cfsql.spark.build('a', 'b', {})", "user='u'", "usr='u'"),
]


@pytest.mark.slow
def test_mypy_reports_exactly_the_misspelt_options(tmp_path):
    lines = ["import cfsql", "import cfsql.spark", "db = cfsql.connect()"]
    lines += [call.format(correct) for call, correct, _ in CALLS]
    misspelt_lines = [call.format(misspelt) for call, _, misspelt in CALLS]
    lines += misspelt_lines
    program = tmp_path / "program.py"
    program.write_text("\n".join(lines))
    result = subprocess.run([sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True)
    error_numbers = {int(number) for number in re.findall(r"program\.py:(\d+): error", result.stdout)}
    assert [lines[number - 1] for number in sorted(error_numbers)] == misspelt_lines, result.stdout

"""Running the `sh`, `sql` and `python` blocks of a documentation page in order, and comparing their output."""

import hashlib
import io
import itertools
import json
import math
import os
import re
import shutil
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import duckdb
from filelock import FileLock

from cfsql.cli.demo import make_sample
from tests.helpers.commands import run_in_process

# A code block, and the `text` block directly after it that documents its output.
_EXAMPLE = re.compile(r"(?ms)^```(?P<language>sh|sql|python)\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```)?")
# Durations, the choice of engine and log timestamps differ between runs.
_NONDETERMINISTIC_TEXT = re.compile(r"in [\d.]+ s \(\w+ engine\)|^\d{4}-\d\d-\d\dT\S+")
_DECIMAL_NUMBER = re.compile(r"([-+]?\d+\.\d+)")
RELATIVE_TOLERANCE = 1e-3


@dataclass(frozen=True, kw_only=True)
class Example:
    """A code block. `output_line_number` is the line of the page at which `documented_output` starts."""

    language: str
    code: str
    documented_output: str | None
    output_line_number: int


@dataclass(frozen=True)
class Mismatch:
    """A difference at `line_number` of a page. None stands for a line that one side lacks."""

    line_number: int
    expected: str | None
    actual: str | None


def parse_examples(page):
    text = page.read_text()
    examples = []
    for match in _EXAMPLE.finditer(text):
        output_offset = match.end() if match["output"] is None else match.start("output")
        example = Example(
            language=match["language"],
            code=match["code"],
            documented_output=match["output"],
            output_line_number=text.count("\n", 0, output_offset) + 1,
        )
        examples.append(example)
    assert examples, f"{page} has no runnable code block"
    return examples


def find_mismatches(page, outputs):
    """Compare `outputs`, one for each example, line by line with the output that `page` documents."""
    mismatches = []
    compared_line_count = 0
    for example, output in zip(parse_examples(page), outputs, strict=True):
        if example.documented_output is None:
            continue
        line_pairs = itertools.zip_longest(_normalize_lines(example.documented_output), _normalize_lines(output))
        for line_number, (expected, actual) in enumerate(line_pairs, example.output_line_number):
            compared_line_count += 1
            if not _is_line_close(expected, actual):
                mismatches.append(Mismatch(line_number, expected, actual))
    assert compared_line_count, f"{page} documents no output"
    return mismatches


def _normalize_lines(text):
    return [" ".join(_NONDETERMINISTIC_TEXT.sub("", line).split()) for line in text.splitlines()]


def _is_line_close(expected, actual):
    """Return True if text and integers are equal, and decimal numbers are within the tolerance."""
    if expected is None or actual is None:
        return False
    if _DECIMAL_NUMBER.sub("\0", expected) != _DECIMAL_NUMBER.sub("\0", actual):
        return False
    return all(map(_is_number_close, _DECIMAL_NUMBER.findall(expected), _DECIMAL_NUMBER.findall(actual)))


def _is_number_close(expected, actual):
    """Allow RELATIVE_TOLERANCE or one unit of the last digit, since another processor may round a fit differently."""
    _, _, decimals = expected.partition(".")
    last_digit_unit = 10 ** -len(decimals)
    return math.isclose(float(expected), float(actual), rel_tol=RELATIVE_TOLERANCE, abs_tol=1.01 * last_digit_unit)


class PageRunner:
    """Runs pages in new directories. Slow results are cached for the test session, across xdist workers."""

    def __init__(self, tmp_path_factory):
        self._tmp_path_factory = tmp_path_factory
        session_directory = tmp_path_factory.getbasetemp()
        if "PYTEST_XDIST_WORKER" in os.environ:
            session_directory = session_directory.parent
        self._cache_directory = session_directory / "page-cache"
        self._cache_directory.mkdir(exist_ok=True)

    def get_demo_store(self):
        """Return the path of a store that `cfsql demo` wrote. Callers must not modify it."""

        def run_demo(path):
            with redirect_stdout(io.StringIO()):
                run_in_process(f"cfsql demo {path}")

        return self._get_cached_file("demo.duckdb", run_demo)

    def run_on_sample(self, page):
        """Run `page` beside the generated sample, and return each example's output."""

        def write_inputs(directory):
            ratings, catalog = make_sample()
            ratings.to_csv(directory / "ratings.csv", index=False)
            catalog.to_csv(directory / "movies.csv", index=False)
            if page.stem == "sql":
                shutil.copy(self.get_demo_store(), directory / "shop.duckdb")

        store_name = "site.duckdb" if page.stem == "sessions" else "shop.duckdb"
        return self._run_once(page, "sample", write_inputs, store_name)

    def run_on_movielens(self, page, data_directory):
        def link_inputs(directory):
            for name in ("u.data", "u.item"):
                (directory / name).symlink_to(data_directory / "ml-100k" / name)

        return self._run_once(page, "movielens", link_inputs, "films.duckdb")

    def run_shop_guide(self, page, orders_path):
        def link_inputs(directory):
            (directory / "orders.csv.gz").symlink_to(orders_path)

        def check_mailing_list(directory):
            assert "because_title" in (directory / "mailing.csv").read_text()[:500]

        return self._run_once(page, str(orders_path), link_inputs, "shop.duckdb", check_mailing_list)

    def run_shop_guide_prefix(self, page, current_page, orders_path):
        """Return the outputs of `page`. If `current_page` starts with the same code, its run is shared."""
        code = [example.code for example in parse_examples(page)]
        current_code = [example.code for example in parse_examples(current_page)]
        if current_code[: len(code)] == code:
            page = current_page
        return self.run_shop_guide(page, orders_path)[: len(code)]

    def _run_once(self, page, input_name, prepare_directory, store_name, check_directory=None):
        """Return each example's output. A released page that has today's code and inputs shares today's run."""
        examples = parse_examples(page)
        sources = [(example.language, example.code) for example in examples]
        digest = hashlib.sha256(json.dumps([page.stem, input_name, sources]).encode()).hexdigest()

        def write_outputs(path):
            directory = self._tmp_path_factory.mktemp(page.stem)
            prepare_directory(directory)
            outputs = self._run_examples(examples, page.name, directory, store_name)
            if check_directory is not None:
                check_directory(directory)
            path.write_text(json.dumps(outputs))

        return json.loads(self._get_cached_file(f"{digest}.json", write_outputs).read_text())

    def _get_cached_file(self, name, create_file):
        path = self._cache_directory / name
        success_marker = self._cache_directory / f"{name}.complete"
        with FileLock(self._cache_directory / f"{name}.cache-lock"):
            if not success_marker.exists():
                path.unlink(missing_ok=True)
                create_file(path)
                success_marker.touch()
        return path

    def _run_examples(self, examples, page_name, directory, store_name):
        namespace = {}
        outputs = []
        for example in examples:
            with chdir(directory), redirect_stdout(io.StringIO()) as stdout:
                if example.language == "python":
                    exec(compile(example.code, page_name, "exec"), namespace)
                elif example.language == "sql":
                    run_sql_script(store_name, example.code)
                else:
                    self._run_shell_example(example)
            outputs.append(stdout.getvalue().replace(f"{directory}{os.sep}", ""))
        return outputs

    def _run_shell_example(self, example):
        for line in example.code.splitlines():
            demo_command = re.fullmatch(r"cfsql demo (?P<path>\S+)", line)
            if demo_command and example.documented_output is None:
                shutil.copy(self.get_demo_store(), demo_command["path"])
            else:
                run_in_process(line)


def run_sql_script(store_path, script):
    """Print the rows of each statement in plain DuckDB, assert that it has some, and return the statement count."""
    with duckdb.connect(Path(store_path), read_only=True) as connection:
        statements = connection.extract_statements(script)
        for statement in statements:
            rows = connection.execute(statement).df()
            assert len(rows), statement.query
            print(rows.to_string(index=False))
    return len(statements)

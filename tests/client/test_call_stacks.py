"""The stacks that a rank interns, and their limits."""

import dataclasses
import functools
import json
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from rankwatch.client.recorder import call_stacks, thread_names
from rankwatch.client.recorder.call_sites import CodeMap
from rankwatch.client.recorder.call_stacks import CallSites
from rankwatch.client.recorder.ring_writer import RingWriter
from rankwatch.protocol.names import LINE_MASK
from rankwatch.protocol.parsing import parse_metadata
from rankwatch.protocol.ring import Layout

LIBRARY = "/site-packages/tool.py"


@pytest.fixture
def writer(tmp_path):
    return RingWriter(str(tmp_path), Layout(lane_slots=1), {})


@pytest.fixture
def sites(writer):
    return CallSites(CodeMap("", ["/torch/"], str(Path(threading.__file__).parent)), writer)


def written(writer):
    notes = map(json.loads, Path(writer.notes_path).read_text().splitlines())
    return {body["id"]: parse_metadata(kind, body, 1) for kind, body in notes if kind == "site"}


def function(path, name="f"):
    """One that calls its first argument with the rest, as if it were written in that file."""
    names = {}
    exec(compile(f"def {name}(then, *rest): return then(*rest)", path, "exec"), names)
    return names[name]


def site_behind(sites, outermost, *inner):
    return outermost(*inner, lambda: sites.find(sys._getframe(1)))


def on_thread(name, action):
    results = []
    thread = threading.Thread(target=lambda: results.append(action()), name=name)
    thread.start()
    thread.join()
    return results[0]


def test_callers_of_a_wrapper_share_its_line_and_not_its_stack(sites, writer):
    inner = function("/torch/module.py"), function("/src/utils.py"), function("/torch/c10d.py")
    one, other = (site_behind(sites, function(f"/src/{name}.py"), *inner) for name in "ab")
    assert one != other
    assert one & LINE_MASK == other & LINE_MASK
    entry = written(writer)[other]
    assert (entry.text, entry.thread) == ("utils.py:1 in f", "MainThread")
    assert entry.stack.startswith("utils.py:1 in f\nb.py:1 in f\n")


def test_the_users_line_is_kept_however_deep_the_library_is(sites, writer):
    library = [function("/site-packages/trainer.py", f"f{depth}") for depth in range(30, 0, -1)]
    site = site_behind(sites, function("/src/run.py"), *library)
    frames = written(writer)[site].stack.split("\n")
    assert frames[:9] == [*(f"trainer.py:1 in f{depth}" for depth in range(1, 9)), "run.py:1 in f"]
    assert sites.text(site) == "run.py:1 in f"


def test_a_dataclass_of_a_library_is_not_the_users_code(sites):
    """As Transformers' TrainingArguments, which joins the job in __post_init__."""
    found = []
    post_init = functools.partial(
        function(LIBRARY), lambda: found.append(sites.find(sys._getframe(1)))
    )
    arguments = dataclasses.make_dataclass("Arguments", [], namespace={"__post_init__": post_init})
    function("/src/train.py", "main")(arguments)
    assert sites.text(*found) == "train.py:1 in main"


def test_the_start_of_a_spawned_process_is_not_the_users_code(sites):
    stack = [("<string>", 1, "<module>"), (LIBRARY, 7, "train"), ("/torch/c10d.py", 9, "barrier")]
    assert sites.code_map.site_of(stack) == "tool.py:7 in train"


def test_a_program_given_as_text_keeps_its_lines(sites):
    stack = [("<string>", 5, "<module>"), ("<string>", 3, "step"), ("/torch/c10d.py", 9, "barrier")]
    assert sites.code_map.site_of(stack) == "<string>:3 in step"


def test_an_error_inside_cython_has_the_users_line(sites):
    with pytest.raises(ValueError, match="greater than 0") as caught:
        function("/src/train.py", "sample")(np.random.choice, 0)
    error = sites.code_map.describe(caught.value)
    assert ".pyx" in error.traceback
    assert error.site == "train.py:1 in sample"


def test_recursion_makes_few_stacks(sites):
    again = function("/src/tree.py")
    assert len({site_behind(sites, *[again] * depth) for depth in range(1, 200)}) == 9


def test_generated_code_keeps_its_line_and_then_a_site(sites, writer, monkeypatch):
    monkeypatch.setattr(call_stacks, "MAX_STACKS", 10)
    monkeypatch.setattr(call_stacks, "MAX_CACHED", 40)
    found = [site_behind(sites, function(f"/src/made{number}.py")) for number in range(100)]
    entries = written(writer)
    assert len(entries) == 41
    assert [bool(entries[site].stack) for site in found] == [True] * 10 + [False] * 90
    texts = [f"made{number}.py:1 in f" for number in range(40)] + [call_stacks.OTHER_LINES] * 60
    assert [entries[site].text for site in found] == texts


def test_threads_without_end_get_few_names(sites, writer):
    def find():
        return sites.find(sys._getframe())

    found = [on_thread(f"Thread-{number}", find) for number in range(30)]
    assert [written(writer)[site].thread for site in found[7:9]] == ["Thread-7", "Thread-N"]
    assert len(set(found)) == 9
    named = {on_thread("x" * (length % 20) + "y" * (length // 20), find) for length in range(400)}
    assert len(named) <= thread_names.MAX_NAMES

"""A file past a limit is refused within a small budget of memory and CPU."""

import resource
import subprocess

import pytest

from tests.support.programs import command, environment

LAUGHS = "x-0: &a0 [a, a, a, a, a, a, a, a, a]\n" + "".join(
    f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)
CHAIN = "x-0: &a0 []\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
FILES = {
    "aliases.yaml": (lambda: LAUGHS, "5,000,000 values"),
    "long-aliases.yaml": (lambda: f"x-a: &a {'a' * 10**6}\nx-b: [{'*a, ' * 10**4}]", "values"),
    "chain.yaml": (lambda: CHAIN + "tasks: [{name: a, strategy: *a1999}]", "not a list"),
    "deep.yaml": (lambda: "- " * 10**6, "nested deeper"),
    "deep-flow.yaml": (lambda: "[" * 10**6, "nest"),  # some builds of libyaml stop it first
    "deep.json": (lambda: "[" * 10**6, "nested deeper"),
    "wide.yaml": (lambda: "- []\n" * 10**7, "5,000,000 values"),
    "wide.json": (lambda: "[" + "{}," * 10**7 + "{}]", "5,000,000 values"),
    "documents.yaml": (lambda: "---\n" * 10**6, "100,000 documents"),
    "command.yaml": (lambda: "tasks: [{name: a, command: " + "a " * 10**7 + "}]", "longer than"),
    "count.yaml": (lambda: "tasks: [{name: a, count: 999999999999}]", "out of range"),
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (400 * 2**20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))  # far above the need: a runaway is killed


def refusal(path):
    result = subprocess.run(
        command("berth", "plan", "--offline", path),
        env=environment(None),
        preexec_fn=cap,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    return result.stderr


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit(tmp_path, name):
    content, cause = FILES[name]
    (path := tmp_path / name).write_text(content())
    assert cause in refusal(path)
    path.unlink()


def test_a_file_without_end():
    assert "64 MiB" in refusal("/dev/zero")

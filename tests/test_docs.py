"""Checks the manual against the product. tests/window/test_manual.py checks keys and menus."""

import inspect
import re
import shlex
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer

from mpg.demo import Street, write_demo
from mpg_annotator.cli import run_command_line
from mpg_annotator.cli.commands import app

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
COMMAND_GROUP = typer.main.get_command(app)
EXAMPLE_PROJECT_NAMES = {"survey"}  # `mpg survey` opens a project and is not a subcommand
TORCHRUN_OPTIONS = {"--nnodes", "--rdzv-endpoint"}  # the manual names these without their command
COMMAND_PATTERN = r"(?:\S+=\S+ )*(?:\S*/)?(?:mpg|run) ([a-z]+)(?: |$)([^#]*)"
OPTION_PATTERN = r"(?<!\S)\[?(--[a-z][a-z-]*)(?:[ =]([a-z][a-z|\\]*))?"
REPOSITORY_PATH_PATTERN = r"(?<![\w./-])(?:mpg|app|packaging|benchmarks|tests)/[\w./-]+"
RELATIVE_LINK_PATTERN = r"\]\((?!http)([^)#]*)#?([^)]*)\)"
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_page(page):
    """Return the text of `page`, which is absolute or relative to the repository root."""
    return (ROOT / page).read_text("utf-8")


def find_code_blocks(page, language):
    """Return the contents of the page's fenced code blocks in `language`."""
    return re.findall(rf"```{language}\n(.*?)```", read_page(page), re.DOTALL)


def iter_code_snippets(page):
    """Yield each line of the page's fenced and indented blocks, and each inline code span."""
    text = read_page(page).replace("\\\n", " ")
    for index, section in enumerate(text.split("```")):
        is_fenced = index % 2 == 1
        if is_fenced:
            yield from section.splitlines()
        else:
            yield from re.findall(r"^    (\S.*)", section, re.MULTILINE)
            yield from (" ".join(span.split()) for span in re.findall(r"`([^`]+)`", section))


def find_heading_anchors(page):
    """Return the link anchor of each heading of the page."""
    headings = re.findall(r"^#+ (.*)", read_page(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def read_reference():
    """Return the documented leading parameters of each name in the reference, by dotted name."""
    parameters_by_name = {}
    for section in read_page("docs/reference.md").split("\n## ")[1:]:
        package = re.search(r"`(.+?)`", section)[1]
        first_column = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
        for signature in re.findall(r"`(.+?)`", first_column):
            name, *parameters = re.findall(r"[\w.]+", signature)
            parameters_by_name[f"{package}.{name}"] = parameters
    return parameters_by_name


def get_options(command):
    """Return the parameters of `command` by option name. `--help` maps to None."""
    options = {name: parameter for parameter in command.params for name in parameter.opts}
    return {"--help": None} | options


def assert_options_are_valid(snippet, known_options):
    """Assert that each option in `snippet` is in `known_options`, with a permitted value."""
    for name, value in re.findall(OPTION_PATTERN, snippet):
        assert name in known_options, snippet
        parameter_type = getattr(known_options[name], "type", None)
        if value and (choices := getattr(parameter_type, "choices", None)):
            assert set(re.findall("[a-z]+", value)) <= set(choices), snippet


def expand_globs(arguments):
    """Replace each argument by the paths that it matches, if there are any."""
    expanded_arguments = []
    for argument in arguments:
        expanded_arguments += [str(path) for path in Path().glob(argument)] or [argument]
    return expanded_arguments


@parametrize_pages
def test_documented_commands_options_and_values_exist(page):
    benchmark_source = "".join(path.read_text("utf-8") for path in ROOT.glob("benchmarks/*.py"))
    benchmark_options = re.findall(r'"(--[a-z-]+)"', benchmark_source)
    all_options = dict.fromkeys([*benchmark_options, *TORCHRUN_OPTIONS])
    for command in (COMMAND_GROUP, *COMMAND_GROUP.commands.values()):
        all_options |= get_options(command)

    for snippet in iter_code_snippets(page):
        if match := re.match(COMMAND_PATTERN, snippet):
            command_name, arguments = match.groups()
            assert command_name in {*COMMAND_GROUP.commands, *EXAMPLE_PROJECT_NAMES}, snippet
            command = COMMAND_GROUP.commands.get(command_name, COMMAND_GROUP)
            assert_options_are_valid(arguments, get_options(command))
        elif snippet.startswith("--"):
            assert_options_are_valid(snippet, all_options)


def test_every_command_is_documented():
    documented_commands = re.findall(r"`mpg ([a-z]+)", read_page("docs/command-line.md"))
    assert COMMAND_GROUP.commands.keys() <= set(documented_commands)


@parametrize_pages
def test_documented_repository_paths_exist(page):
    for snippet in iter_code_snippets(page):
        for relative_path in re.findall(REPOSITORY_PATH_PATTERN, snippet):
            assert (ROOT / relative_path).exists(), snippet


@parametrize_pages
def test_python_examples_compile_and_their_imports_resolve(page):
    for block in find_code_blocks(page, "python"):
        compile(block, page.name, "exec")
        import_lines = re.findall(r"^from mpg.* import [^(]*?$", block, re.MULTILINE)
        exec("\n".join(import_lines), {})


def test_reference_names_exist_with_their_leading_parameters():
    for name, expected_parameters in read_reference().items():
        definition = resolve_name(name)
        if expected_parameters:
            parameters = [key for key in inspect.signature(definition).parameters if key != "self"]
            assert parameters[: len(expected_parameters)] == expected_parameters, name


def test_reference_lists_every_name_that_an_example_imports():
    source = "\n".join(block for page in PAGES for block in find_code_blocks(page, "python"))
    imported_names = {
        f"{module}.{name}"
        for module, names in re.findall(r"^from (mpg\S*) import (.+)", source, re.MULTILINE)
        for name in re.findall(r"\w+", names)
    }
    assert imported_names
    assert imported_names <= read_reference().keys()


def test_python_examples_write_their_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(find_code_blocks("docs/python.md", "python")), {})
    for expected_output in ("more-results/next.laz", "delivery/street.laz", "curve.png"):
        assert (tmp_path / expected_output).stat().st_size


@pytest.mark.parametrize(
    ("page", "expected_output"),
    [("tutorial.md", "delivery/report.html"), ("command-line.md", "more-results/next.laz")],
)
def test_shell_examples_write_their_outputs(page, expected_output, tmp_path, monkeypatch):
    """Run the examples on small scans with `--effort preview`, except those that open a window."""
    monkeypatch.chdir(tmp_path)
    write_demo(Path("tiles"), Street(6000)).clicks.rename("clicks.csv")
    for directory in ("more-tiles", "labelled", "unseen"):
        Path(directory).mkdir()
        Street(12_000, tile=len(directory)).write(Path(directory, "next.laz"), truth=True)

    script = "".join(find_code_blocks(f"docs/{page}", "sh")).replace("\\\n", " ")
    for line in script.splitlines():
        arguments = shlex.split(line, comments=True)[1:]
        if len(arguments) <= 1:  # a comment, or a command that opens the window
            continue
        arguments = expand_globs(arguments)
        known_options = get_options(COMMAND_GROUP.commands[arguments[0]])
        for name, value in (("--effort", "preview"), ("--points", "6000")):
            if name in known_options:
                arguments += [name, value]
        assert run_command_line(arguments) == 0, line
    assert Path(expected_output).stat().st_size


@parametrize_pages
def test_relative_links_and_anchors_resolve(page):
    for relative_path, anchor in re.findall(RELATIVE_LINK_PATTERN, read_page(page)):
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        if anchor:
            assert anchor in find_heading_anchors(target)


def test_readme_lists_every_page():
    readme = read_page("README.md")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


def test_notices_name_every_dependency():
    requirements = tomllib.loads(read_page("pyproject.toml"))["project"]["dependencies"]
    dependency_names = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    assert dependency_names <= set(re.findall(r"[\w-]+", read_page("NOTICES.md")))

"""The Python names that release 0.1.0 documents still exist.

Names are strings here, so that a refactoring tool cannot rename them along with their definitions.
"""

import inspect
from dataclasses import fields, is_dataclass
from pkgutil import resolve_name

import pytest

# Each callable's released positional parameters, in order, and its documented keywords.
SIGNATURES = {
    "mpg.demo:Street": ("points seed tile", "points tile"),
    "mpg.demo:Street.write": ("self path", "truth"),
    "mpg.demo:Street.clicks": ("self per_class", "per_class"),
    "mpg.demo:write_demo": ("folder street listener", "listener"),
    "mpg.project:Project": ("folder", "read_only"),
    "mpg.project:Project.create": ("folder", ""),
    "mpg.project:Project.add_scan": ("self path", ""),
    "mpg.project:Project.edit": ("self title strokes scheme", "scheme"),
    "mpg.project:Project.click": ("self scan_id point class_id", ""),
    "mpg.project:Project.undo": ("self", ""),
    "mpg.project:Project.labelling": ("self scan_id points", ""),
    "mpg.project:final_labelling": ("points labels prediction scheme calibration", ""),
    "mpg.scans:load_scan": ("path folder", "listener"),
    "mpg.workflows.requests:TrainingOptions": (
        "effort seed device engine steps ppf_threshold plf_entropy_limit",
        "effort",
    ),
    "mpg.workflows.segment:segment": ("scans clicks out", "classes options suggest listener"),
    "mpg.workflows.apply:apply_model": ("model scans out", "scheduler listener"),
    "mpg.workflows.train:train_project": ("project options", "listener"),
    "mpg.workflows.train:train_saved_project": ("folder options", "folder listener"),
    "mpg.workflows.export:ExportOptions": (
        "format evidence label_origin per_class native_codes overwrite min_confidence",
        "format per_class",
    ),
    "mpg.workflows.export:export_project": ("project out options", "listener"),
    "mpg.workflows.export:plan_export": ("snapshot out options scan_ids", ""),
    "mpg.workflows.export:run_export": ("plan listener", "listener"),
    "mpg.workflows.evaluate:evaluate": ("truth clicks", "strategy options listener"),
    "mpg.workflows.audit:draw_audit": ("snapshot count seed listener", "listener"),
    "mpg.workflows.assistant:Assistant": ("project", ""),
    "mpg.workflows.assistant:Assistant.poll": ("self", ""),
    "mpg.workflows.assistant:Assistant.train": ("self", ""),
    "mpg.workflows.learning:ProjectPreview": ("snapshot scans", ""),
    "mpg.workflows.events:Progress": ("task done total", "task done total"),
    "mpg.sparse:select_engine": ("name device precision", "name device precision"),
    "mpg.sparse.engine:Grid.convolve": ("self features kernel stencil", ""),
    "mpg.method.unet:UNet": ("architecture in_channels class_count", "in_channels class_count"),
    "mpg.method.minkowski_weights:load_minkowski_weights": ("path architecture", ""),
}
CLASS_MEMBERS = {
    "mpg.errors:MpgError": "",
    "mpg.project:Project": "__enter__ __exit__ scheme",
    "mpg.project:Snapshot": "",
    "mpg.method.recipes:Recipe": "gated selection confidence_power boundary",
    "mpg.workflows.events:TrainingStep": "stage step loss",
    "mpg.workflows.events:Suggested": "",
    "mpg.workflows.events:Notice": "",
    "mpg.workflows.events:Failed": "",
    "mpg_annotator.actions:Action": "",
    "mpg_annotator.model.overlays:Overlay": "",
    "mpg_annotator.model.workspace:Workspace": "",
    "mpg_annotator.tools:Tool": "press",
    "mpg_annotator.workbench:Workbench": "",
}
# Members of each callable's return type, or of its element type if it returns a list.
RESULT_MEMBERS = {
    "mpg.demo:Street.clicks": "name point",
    "mpg.demo:write_demo": "scan clicks classes",
    "mpg.project:Project.add_scan": "id",
    "mpg.project:Project.labelling": "class_id confidence origin",
    "mpg.project:Scheme.find": "id",
    "mpg.project:Project.scheme.fget": "adding find",
    "mpg.sparse:select_engine": "device grid notice",
    "mpg.workflows.evaluate:evaluate": "miou iou plot",
}
MODULES_AND_CONSTANTS = [
    "mpg.geometry.building",
    "mpg.method.cpcm",
    "mpg.method.objective",
    "mpg.method.plf",
    "mpg.method.ppf",
    "mpg.method.training",
    "mpg.method.unet:SMALL",
    "mpg.method.views",
    "mpg.project.database:FORMAT_VERSION",
    "mpg.workflows.predict",
    "mpg_annotator.actions:menus",
    "mpg_annotator.model.overlays:OVERLAYS",
    "mpg_annotator.tools:TOOLS",
    "mpg_annotator.workbench:PANELS",
]


def get_member_names(cls):
    field_names = [field.name for field in fields(cls)] if is_dataclass(cls) else []
    return {*dir(cls), *field_names}


@pytest.mark.parametrize("name", sorted(SIGNATURES | CLASS_MEMBERS))
def test_public_name_is_a_definition_and_not_an_alias(name):
    assert resolve_name(name).__qualname__ == name.partition(":")[2]


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_accepts_released_calls(name):
    """An undocumented positional parameter may be renamed, but no parameter may move."""
    released_names, keywords = (names.split() for names in SIGNATURES[name])
    parameters = inspect.signature(resolve_name(name)).parameters
    positional = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert set(keywords) <= parameters.keys()
    assert len(positional) >= len(released_names)
    for parameter, released_name in zip(positional, released_names):
        is_renamed = released_name not in parameters and parameter.name not in released_names
        assert parameter.name == released_name or is_renamed
    added_parameters = positional[len(released_names) :]
    assert all(parameter.default is not parameter.empty for parameter in added_parameters)


@pytest.mark.parametrize("name", [name for name, members in CLASS_MEMBERS.items() if members])
def test_class_has_documented_members(name):
    assert set(CLASS_MEMBERS[name].split()) <= get_member_names(resolve_name(name))


@pytest.mark.parametrize("name", RESULT_MEMBERS)
def test_result_has_documented_members(name):
    annotation = inspect.get_annotations(resolve_name(name), eval_str=True)["return"]
    result_type = getattr(annotation, "__args__", [annotation])[0]
    assert set(RESULT_MEMBERS[name].split()) <= get_member_names(result_type)


@pytest.mark.parametrize("name", MODULES_AND_CONSTANTS)
def test_documented_module_or_constant_exists(name):
    assert resolve_name(name)

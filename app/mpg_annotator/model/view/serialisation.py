"""The JSON form in which a project stores its view: camera, display settings and selection."""

from dataclasses import dataclass, field
from typing import Any

from mpg_annotator.model.view.camera import Camera
from mpg_annotator.model.view.display_settings import DisplaySettings


@dataclass(frozen=True)
class ViewState:
    """The state of the view that is restored when a project is opened again."""

    scan_ids: tuple[int, ...] = ()  # the selected scans, which `camera` frames
    shows_neighbours: bool = True
    camera: Camera = field(default_factory=Camera)
    display: DisplaySettings = field(default_factory=DisplaySettings)


def serialise_view(view: ViewState) -> dict[str, Any]:
    """Return the stored form of `view`."""
    return {
        "scans": list(view.scan_ids),
        "neighbours": view.shows_neighbours,
        "camera": _serialise_camera(view.camera),
        "display": _serialise_display(view.display),
    }


def parse_view(stored: Any) -> ViewState:
    """Parse the result of `serialise_view`. A missing or incomplete value gives the defaults."""
    try:
        return ViewState(
            scan_ids=tuple(stored["scans"]),
            shows_neighbours=stored["neighbours"],
            camera=_parse_camera(stored["camera"]),
            display=_parse_display(stored["display"]),
        )
    except (KeyError, TypeError):
        return ViewState()


def _serialise_camera(camera: Camera) -> dict[str, Any]:
    """Return the stored form of `camera`."""
    return {
        "target": list(camera.target),
        "yaw": camera.yaw,
        "pitch": camera.pitch,
        "span": camera.span,
        "orthographic": camera.orthographic,
        "width": camera.width,
        "height": camera.height,
    }


def _parse_camera(stored: dict[str, Any]) -> Camera:
    """Parse a stored camera. Raises KeyError if a key is missing."""
    return Camera(
        yaw=stored["yaw"],
        pitch=stored["pitch"],
        span=stored["span"],
        orthographic=stored["orthographic"],
        width=stored["width"],
        height=stored["height"],
    ).with_target(stored["target"])


def _serialise_display(display: DisplaySettings) -> dict[str, Any]:
    """Return the stored form of the display settings that persist on reopening."""
    return {
        "colouring": display.colour_mode,
        "opacity": display.opacity,
        "point_size": display.point_size,
        "eye_dome": display.eye_dome,
        "ceiling": display.ceiling,
        "ppf_threshold": display.ppf_threshold,
        "plf_entropy_limit": display.plf_entropy_limit,
    }


def _parse_display(stored: dict[str, Any]) -> DisplaySettings:
    """Parse stored display settings. Those that are not stored get their defaults."""
    return DisplaySettings(
        colour_mode=stored["colouring"],
        opacity=stored["opacity"],
        point_size=stored["point_size"],
        eye_dome=stored["eye_dome"],
        ceiling=stored["ceiling"],
        ppf_threshold=stored["ppf_threshold"],
        plf_entropy_limit=stored["plf_entropy_limit"],
    )

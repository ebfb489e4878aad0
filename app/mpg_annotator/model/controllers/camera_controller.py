"""The camera of the view, its animation, and the detection of when it stops moving."""

from dataclasses import replace

from PySide6.QtCore import QEasingCurve, QObject, QTimer, QVariantAnimation, Signal

from mpg_annotator.model.view.camera import Camera

CAMERA_IDLE_MILLISECONDS = 180  # without a move, after which the view is drawn in full
ANIMATION_MILLISECONDS = 350


class CameraController(QObject):
    """Holds the current camera, and signals when it moves and when it stops."""

    camera_moved = Signal()
    camera_stopped = Signal()

    def __init__(self, parent: QObject, camera: Camera) -> None:
        super().__init__(parent)
        self.camera = camera
        self._animation_start = self._animation_end = camera
        self._idle_timer = QTimer(self, singleShot=True, interval=CAMERA_IDLE_MILLISECONDS)
        self._idle_timer.timeout.connect(self._on_idle_timeout)
        self._animation = QVariantAnimation(self)
        self._animation.setStartValue(0.0)
        self._animation.setEndValue(1.0)
        self._animation.setDuration(ANIMATION_MILLISECONDS)
        self._animation.setEasingCurve(QEasingCurve.Type.InOutCubic)
        self._animation.valueChanged.connect(self._step_animation)

    @property
    def is_moving(self) -> bool:
        """Whether the camera is animating, or moved within `CAMERA_IDLE_MILLISECONDS`."""
        return self._idle_timer.isActive() or self._is_animating

    @property
    def final_camera(self) -> Camera:
        """The camera at the end of the running animation, or else the current camera."""
        return self._animation_end if self._is_animating else self.camera

    @property
    def _is_animating(self) -> bool:
        return self._animation.state() == QVariantAnimation.State.Running

    def set_camera(self, camera: Camera) -> None:
        """Stop any animation, and make `camera` current immediately."""
        self._animation.stop()
        self._update_camera(camera)

    def animate_camera(self, end_camera: Camera) -> None:
        """Start an animation from the current camera to `end_camera`."""
        self._animation.stop()
        self._animation_start, self._animation_end = self.camera, end_camera
        self._animation.start()

    def resize_viewport(self, width: int, height: int) -> None:
        """Set the viewport size in logical pixels. A running animation continues."""
        self._update_camera(replace(self.camera, width=max(width, 1), height=max(height, 1)))

    def close(self) -> None:
        """Stop the animation and the idle timer."""
        self._animation.stop()
        self._idle_timer.stop()

    def _update_camera(self, camera: Camera) -> None:
        """Store `camera`, restart the idle timer and emit `camera_moved`."""
        self.camera = camera
        self._idle_timer.start()
        self.camera_moved.emit()

    def _step_animation(self, fraction: float) -> None:
        """Move the camera to `fraction` (0 to 1) of the animation, at the current viewport size."""
        start = replace(self._animation_start, width=self.camera.width, height=self.camera.height)
        self._update_camera(start.interpolate_to(self._animation_end, fraction))

    def _on_idle_timeout(self) -> None:
        """Emit `camera_stopped`, unless an animation is still running."""
        if not self.is_moving:
            self.camera_stopped.emit()

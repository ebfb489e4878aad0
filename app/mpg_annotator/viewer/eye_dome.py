"""Eye-dome lighting, which darkens each pixel by its depth behind the neighbouring pixels.

VTK's implementation takes three passes, and outlines every sparse point in black.
"""

from PySide6.QtCore import QObject
from PySide6.QtGui import QOpenGLContext
from PySide6.QtOpenGL import QOpenGLShader, QOpenGLShaderProgram, QOpenGLVertexArrayObject

from mpg_annotator.model.view.camera import Camera

GL_TRIANGLES, GL_ZERO, GL_ONE, GL_SRC_COLOR = 0x0004, 0, 1, 0x0300
GL_BLEND, GL_DEPTH_TEST, GL_TEXTURE_2D, GL_TEXTURE0 = 0x0BE2, 0x0B71, 0x0DE1, 0x84C0

VERTEX_SHADER = """#version 150
void main() { gl_Position = vec4(gl_VertexID == 1 ? 3 : -1, gl_VertexID == 2 ? 3 : -1, 0, 1); }
"""

FRAGMENT_SHADER = """#version 150
uniform sampler2D depths;
uniform float near, far, targetDepth, pixelSize, radius, perspective;
out vec4 light;

float readDepth(ivec2 pixel) {
  return texelFetch(depths, clamp(pixel, ivec2(0), textureSize(depths, 0) - 1), 0).r;
}
float toMetres(float d) {
  return perspective > 0.5 ? near * far / mix(far, near, d) : mix(near, far, d);
}
void main() {
  ivec2 centre = ivec2(gl_FragCoord.xy);
  float rawDepth = readDepth(centre), depth = toMetres(rawDepth), shade = 0.0;
  float scale = max(pixelSize * mix(1.0, depth / targetDepth, perspective), 0.012);
  int r = int(radius);
  ivec2 offsets[4] = ivec2[](ivec2(0, r), ivec2(r, 0), ivec2(0, -r), ivec2(-r, 0));
  for (int i = 0; i < 4; i++) {
    float gap = max(depth - toMetres(readDepth(centre + offsets[i])), 0.0) / scale;
    shade += gap / (gap + 4.0);
  }
  light = vec4(vec3(rawDepth < 1.0 ? 1.0 - 0.75 * shade / (shade + 0.7) : 1.0), 1.0);
}
"""


class EyeDomeLighting(QObject):
    """Owns the shader. The canvas's OpenGL context must be current to create or use it."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._program = QOpenGLShaderProgram(self)
        self._program.addShaderFromSourceCode(QOpenGLShader.ShaderTypeBit.Vertex, VERTEX_SHADER)
        self._program.addShaderFromSourceCode(QOpenGLShader.ShaderTypeBit.Fragment, FRAGMENT_SHADER)
        self._program.link()
        self._empty_vertex_array = QOpenGLVertexArrayObject(self)
        self._empty_vertex_array.create()

    def apply_shading(
        self,
        depth_texture: int,
        camera: Camera,
        clipping_range: tuple[float, float],
        pixel_ratio: float,
    ) -> None:
        """Darken the bound framebuffer according to `depth_texture`.

        `clipping_range` is the (near, far) distance in metres with which the points were drawn.
        """
        gl = QOpenGLContext.currentContext().functions()
        if not self._program.bind():
            return  # Qt has logged the cause, and the view is usable without shading.
        uniforms = {
            "near": clipping_range[0],
            "far": clipping_range[1],
            "targetDepth": camera.distance,
            "pixelSize": camera.metres_per_pixel,
            "radius": round(1.5 * pixel_ratio),
            "perspective": not camera.orthographic,
        }
        for name, value in uniforms.items():
            gl.glUniform1f(self._program.uniformLocation(name), float(value))
        gl.glActiveTexture(GL_TEXTURE0)
        gl.glBindTexture(GL_TEXTURE_2D, depth_texture)
        gl.glDisable(GL_DEPTH_TEST)
        gl.glEnable(GL_BLEND)
        gl.glBlendFuncSeparate(GL_ZERO, GL_SRC_COLOR, GL_ZERO, GL_ONE)
        self._empty_vertex_array.bind()
        gl.glDrawArrays(GL_TRIANGLES, 0, 3)
        self._empty_vertex_array.release()
        self._program.release()
        gl.glEnable(GL_DEPTH_TEST)

/* Emits one triangle that covers the viewport. */

void main() {
  v_uv = 0.5 + 0.5 * in_corner.xy;
  gl_Position = vec4(in_corner.xy, 0.0, 1.0);
}
